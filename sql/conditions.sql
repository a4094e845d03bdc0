-- Each weather report beside those before it. A window function sees only the reports known at the cutoff.
{{ config(key=["origin", "time_hour"], event_time="time_hour", description="The weather, and where it is heading") }}

select
    origin,
    time_hour,
    precip > 0 or visib < 3 as is_bad,
    -- By time and not by rows, since some hours are missing.
    humid - avg(humid) over (
        partition by origin order by time_hour range between interval 6 hour preceding and interval 1 hour preceding
    ) as humid_rise
from {{ ref("weather_reports") }}

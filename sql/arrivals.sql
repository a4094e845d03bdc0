-- Flights by the time they arrived, so that a window over this table holds the most recent news.
-- It needs no time logic: arrived_at is null until the flight is in, and the row appears then.
{{ config(event_time="arrived_at", description="Flights that have arrived") }}

select carrier, flight, sched_dep, origin, dest, tailnum, arrived_at, arr_delay, (arr_delay > 15)::integer as was_late
from {{ ref("flights") }}
where arrived_at is not null

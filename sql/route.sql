-- A rank moves whenever any route's delays do, so this runs once a week. With an entity, it is also a feature view.
{{ config(entity=["origin", "dest"], every="1w", description="How each route did in the last four weeks") }}

select origin, dest, avg(was_late) as late_share_28d, percent_rank() over (order by avg(was_late)) as late_rank
from {{ ref("arrivals") }}
where arrived_at >= {{ as_of }} - interval 28 day
group by origin, dest

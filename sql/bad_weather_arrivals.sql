-- Flights that were due to leave in rain or fog. A joined row appears once both its rows are known.
{{ config(key=["carrier", "flight", "sched_dep"], event_time="arrived_at", description="Arrivals out of bad weather") }}

select a.carrier, a.flight, a.sched_dep, a.arrived_at, a.was_late
from {{ ref("arrivals") }} a
join {{ ref("conditions") }} c on c.origin = a.origin and c.time_hour = date_trunc('hour', a.sched_dep)
where c.is_bad

"""Every flight that left New York in 2013, the weather at its airports, and when each value became known.

The files were compiled afterwards and record no known times. These are our assumptions:

- The schedule was known a day ahead, and did not change.
- So was the aircraft. This is optimistic: `tailnum` is the one that flew in the end, after any swap.
- A delay was known the moment the flight left or reached the gate.
- A cancellation is never known, because the data does not say when it was announced. A cancelled flight looks like
  one that has not left yet, and a diverted one like one still in the air. Only cancelled flights lack a `tailnum`,
  so no feature may count the missing ones.
"""

import hitherto as ht
from features.nycflights import read_flights, read_weather

flights = ht.Source(
    "flights",
    read=read_flights,
    key=["carrier", "flight", "sched_dep"],
    event_time="sched_dep",
    known_at="sched_dep - interval 24 hour",
    # Each delay is null until its own time, and so is the column that holds that time.
    late={"dep_delay": "departed_at", "arr_delay": "arrived_at"},
    description="Schedules, with delays once known",
)

weather_reports = ht.Source(
    "weather_reports",
    read=read_weather,
    key=["origin", "time_hour"],
    event_time="time_hour",
    # The row stamped 14:00 holds observations up to 14:51, so joining on the same hour would read the future.
    known_at="time_hour + interval 1 hour",
    description="Hourly weather at each airport",
)

"""The data, and when each value became known. Nothing built on it can see a value any earlier."""

import hitherto as ht

orders = ht.Source(
    "orders",
    read="data/orders.csv",  # or a glob, such as "data/orders/*.parquet"
    key="order_id",  # a later row with the same key corrects the order
    event_time="ordered_at",  # the moment that a row is about
    known_at="recorded_at",  # when we could first have had it
    late={"delivery_days": "delivered_at"},  # in the file from the start, but unknown until the parcel arrives
)

customers = ht.Source("customers", read="data/customers.csv", key="customer_id", known_at="updated_at")

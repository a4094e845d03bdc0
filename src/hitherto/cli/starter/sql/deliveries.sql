-- At any cutoff, these are the rows that this query would have given on the data as it was known then.
{{ config(key="order_id", event_time="delivered_at") }}

select
    o.order_id,
    o.customer_id,
    o.delivered_at,
    greatest(o.delivery_days - c.promised_days, 0) as days_late
from {{ ref("orders") }} o
join {{ ref("customers") }} c on c.customer_id = o.customer_id
where o.delivered_at is not null

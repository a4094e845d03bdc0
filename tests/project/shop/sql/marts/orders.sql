{{ config(materialized='incremental', unique_key='order_id', on_schema_change='fail') }}

with orders as (
    select * from {{ ref('stg_orders') }}
    {% if is_incremental() %}
    where order_id > (select max(order_id) from {{ this }})
    {% endif %}
),

paid as (
    select order_id, {{ amount_by_method() }} sum(amount) as amount
    from {{ ref('stg_payments') }}
    group by 1
)

select orders.*, paid.card_amount, paid.coupon_amount, paid.amount, paid.amount >= {{ var('large_order') }} as is_large
from orders
left join paid on orders.order_id = paid.order_id

{{ config(materialized='table') }}

WITH totals AS (
    SELECT customer_id, COUNT(*) AS order_count, SUM(amount) AS lifetime_value
    FROM {{ ref('orders') }}
    WHERE status != '{{ var("ignored_status", "cancelled") }}'
    GROUP BY customer_id
)

SELECT customer_id, c.name, c.country, COALESCE(t.order_count, 0) AS order_count, t.lifetime_value
FROM {{ ref('stg_customers') }} AS c
LEFT JOIN totals AS t USING (customer_id)

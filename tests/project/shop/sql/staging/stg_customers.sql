with source as (
    select * from {{ source('raw', 'raw_customers') }}
),

ranked as (
    select *, row_number() over (partition by id order by loaded_at desc) as recency
    from source
)

select id as customer_id, name, upper(coalesce(country, 'unknown')) as country
from ranked
where recency = 1

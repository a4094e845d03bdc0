{{ config(materialized='view', tags=['staging']) }}

with source as (
    select * from {{ source('raw', 'raw_orders') }}
),

renamed as (
    select id as order_id, user_id as customer_id, status
    from source
    qualify row_number() over (partition by id order by loaded_at desc) = 1
)

select * from renamed

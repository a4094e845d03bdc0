select id as payment_id, order_id, method, {{ cents_to_units('cents') }} as amount
from {{ source('raw', 'raw_payments') }}

union all

select id, order_id, method, {{ cents_to_units('-cents') }}
from {{ source('raw', 'raw_refunds') }}

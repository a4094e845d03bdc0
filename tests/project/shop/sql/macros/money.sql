{% macro cents_to_units(column) -%}
    ({{ column }} / 100)::decimal(16, 2)
{%- endmacro %}

{% macro payment_methods() %}
    {{ return(var("methods")) }}
{% endmacro %}

{% macro amount_by_method() %}
    {% for method in payment_methods() %}
    sum(case when method = '{{ method }}' then amount else 0 end) as {{ method }}_amount,
    {% endfor %}
{% endmacro %}

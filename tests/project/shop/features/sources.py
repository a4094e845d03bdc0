import hitherto as ht

raw = [
    ht.Source(name, read=f"data/{name}.csv", known_at="loaded_at")
    for name in ("raw_customers", "raw_orders", "raw_payments", "raw_refunds")
]

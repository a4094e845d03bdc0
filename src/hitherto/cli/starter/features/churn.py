"""Each Monday, for each recent customer: will the next 30 days pass without an order?"""

import hitherto as ht

customer = ht.FeatureView(
    "customer",
    source="orders",
    entity="customer_id",
    features={
        "orders_30d": ht.count(window="30d"),
        "spend_90d": ht.sum("amount", window="90d"),
        "seconds_idle": ht.time_since(),
    },
)
service = ht.FeatureView(
    "service",
    source="deliveries",
    entity="customer_id",
    features={"last_days_late": ht.latest("days_late"), "mean_days_late_90d": ht.mean("days_late", window="90d")},
)
account = ht.FeatureView("account", source="customers", entity="customer_id", features={"plan": ht.latest("plan")})

churn = ht.Dataset(
    "churn",
    spine=ht.Grid("orders", entity="customer_id", every="1w", start="2024-02-05", active_within="30d"),
    features=["customer", "service", "account"],
    # Null until the 30 days are over, so no model learns from an outcome that nobody knew yet.
    label=ht.Label(ht.count(window="30d"), source="orders", entity="customer_id", then="value = 0"),
)


def models() -> dict[str, object]:
    """A function, so that only a backtest waits for scikit-learn to load."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    return {"trees": HistGradientBoostingClassifier(max_iter=30, max_depth=3, random_state=0)}


monthly = ht.Backtest(
    "monthly",
    dataset="churn",
    models=models,
    windows=ht.Expanding(start="2024-07-01", end="2024-12-01", test="1mo"),  # refit each month, on all that was known
    metrics=["roc_auc", "average_precision"],
)

"""Featuretools' default depth 2 features for a task of the job `suggestion`, as a script for its own environment.

Usage: `featuretools_synthesis.py TASK`, in the directory that has `data/rows.parquet` and the task's tables. It writes
`output.parquet`, with one row for each of those rows, in order.
"""

import sys

import featuretools as ft
import pandas as pd


def read_table(name: str) -> pd.DataFrame:
    table = pd.read_parquet(f"data/{name}.parquet")
    for column in table.select_dtypes("datetimetz"):
        table[column] = table[column].dt.tz_convert(None)
    return table


def synthesize_features(entity_set: ft.EntitySet, target: str, cutoffs: pd.DataFrame, **options) -> pd.DataFrame:
    """`cutoffs` has the target's key and then the time."""
    cutoffs = cutoffs.set_axis(["instance_id", "time"], axis="columns").assign(row=range(len(cutoffs)))
    options |= {"cutoff_time": cutoffs, "include_cutoff_time": False, "max_depth": 2}
    features, _ = ft.dfs(entityset=entity_set, target_dataframe_name=target, **options)
    assert features.pop("row").tolist() == cutoffs["row"].tolist()
    return features


def synthesize_flights(entity_set: ft.EntitySet, rows: pd.DataFrame) -> pd.DataFrame:
    """Aggregates are refreshed weekly, since a pass over the tables for each distinct cutoff would take days."""
    flights, weather = read_table("flights").reset_index(names="id"), read_table("weather_reports")
    flights["known_at"] = flights["sched_dep"] - pd.Timedelta("24h")
    flights["tailnum"] = flights["tailnum"].fillna("unknown")
    weather["known_at"] = weather["time_hour"] + pd.Timedelta("1h")
    cutoffs = rows.merge(flights, on=["carrier", "flight", "sched_dep"], how="left")[["id", "cutoff"]]
    late_columns = {"arrived_at": ["arr_delay", "dep_delay", "departed_at"]}
    entity_set.add_dataframe(flights, "flights", "id", time_index="known_at", secondary_time_index=late_columns)
    entity_set.add_dataframe(weather, "weather", "report_id", make_index=True, time_index="known_at")
    for column in ("carrier", "origin", "dest", "tailnum"):
        entity_set.normalize_dataframe("flights", f"{column}s", column, make_time_index=False)
    entity_set.add_relationship("origins", "origin", "weather", "origin")
    # With `approximate=`, Featuretools reads the flight's own row with no cutoff, and so would see its outcome.
    outcomes = {"drop_exact": ["arr_delay", "dep_delay"], "drop_contains": ["(arrived_at)", "(departed_at)"]}
    return synthesize_features(entity_set, "flights", cutoffs, approximate="7 days", **outcomes)


def synthesize_churn(entity_set: ft.EntitySet, rows: pd.DataFrame) -> pd.DataFrame:
    lines = read_table("lines").drop(columns="Description")
    entity_set.add_dataframe(lines, "lines", "line_id", make_index=True, time_index="InvoiceDate")
    entity_set.normalize_dataframe("lines", "invoices", "InvoiceNo", ["CustomerID", "Country"])
    entity_set.normalize_dataframe("invoices", "customers", "CustomerID", ["Country"])
    return synthesize_features(entity_set, "customers", rows[["CustomerID", "cutoff"]])


def synthesize_forecast(entity_set: ft.EntitySet, rows: pd.DataFrame) -> pd.DataFrame:
    weather = read_table("weather")
    weather["known_at"] = weather["time_hour"] + pd.Timedelta("55min")
    forecasts = rows[["origin"]].assign(hours_ahead=rows["horizon"].astype(str).str.removesuffix("h").astype(int))
    forecasts["target_hour"] = (rows["cutoff"].dt.hour + forecasts["hours_ahead"]) % 24
    entity_set.add_dataframe(weather, "weather", "report_id", make_index=True, time_index="known_at")
    entity_set.add_dataframe(forecasts.reset_index(names="id"), "forecasts", "id")
    entity_set.normalize_dataframe("weather", "origins", "origin", make_time_index=False)
    entity_set.add_relationship("origins", "origin", "forecasts", "origin")
    return synthesize_features(entity_set, "forecasts", rows["cutoff"].reset_index())


if __name__ == "__main__":
    synthesize = {"flights": synthesize_flights, "churn": synthesize_churn, "forecast": synthesize_forecast}
    synthesize[sys.argv[1]](ft.EntitySet("task"), read_table("rows")).to_parquet("output.parquet", index=False)

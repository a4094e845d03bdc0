"""Depth 2 features of customers in Featuretools or fastdfs, as a script for their own environment.

Usage: `deep_features.py featuretools|fastdfs REQUESTS_PATH OUTPUT_PATH`, in the directory that has the tables. It
prints the seconds that the features took, which leave out imports, files and the library's preparation of the tables.
"""

import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter

import pandas as pd

AGGREGATES = ["count", "sum", "mean", "min", "max", "std"]
PRIMARY_KEYS = {"customers": "customer_id", "products": "product_id", "orders": "order_id"}
PARENT_TABLES = ["customers", "products"]

Tables = dict[str, pd.DataFrame]


def prepare_featuretools(tables: Tables, requests: pd.DataFrame) -> Callable[[], pd.DataFrame]:
    """Uses the default of one chunk for each cutoff, and no `approximate=`, which would move the cutoffs."""
    import featuretools as ft

    entity_set = ft.EntitySet("shop")
    for name, table in tables.items():
        entity_set.add_dataframe(table, name, PRIMARY_KEYS[name], time_index="ordered_at" if name == "orders" else None)
    for name in PARENT_TABLES:
        entity_set.add_relationship(name, PRIMARY_KEYS[name], "orders", PRIMARY_KEYS[name])
    options = {"agg_primitives": AGGREGATES, "trans_primitives": [], "max_depth": 2, "features_only": True}
    features = ft.dfs(entityset=entity_set, target_dataframe_name="customers", **options)
    cutoffs = requests.rename(columns={"cutoff": "time"})
    return partial(ft.calculate_feature_matrix, features, entity_set, cutoffs, include_cutoff_time=False)


def prepare_fastdfs(tables: Tables, requests: pd.DataFrame) -> Callable[[], pd.DataFrame]:
    """Uses its DuckDB engine, in memory. It counts the step from a request to its customer in `max_depth`."""
    import fastdfs
    from loguru import logger

    logger.remove()
    foreign_keys = [("orders", PRIMARY_KEYS[name], name, PRIMARY_KEYS[name]) for name in PARENT_TABLES]
    database = fastdfs.create_rdb(tables, "shop", PRIMARY_KEYS, foreign_keys, {"orders": "ordered_at"})
    database = database.canonicalize_key_types()
    config = fastdfs.DFSConfig(agg_primitives=AGGREGATES, max_depth=3, engine="dfs2sql", engine_path=":memory:")
    key_mappings = {"customer_id": "customers.customer_id"}
    return partial(fastdfs.compute_dfs_features, database, requests, key_mappings, "cutoff", config)


def main(library: str, requests_path: str, output_path: str) -> None:
    tables = {name: pd.read_parquet(f"data/{name}.parquet") for name in PRIMARY_KEYS}
    prepare = {"featuretools": prepare_featuretools, "fastdfs": prepare_fastdfs}[library]
    compute_features = prepare(tables, pd.read_parquet(requests_path))
    start_time = perf_counter()
    result = compute_features()
    seconds = perf_counter() - start_time
    result.to_parquet(output_path, index=False)
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])

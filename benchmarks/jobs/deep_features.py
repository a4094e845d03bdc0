"""Every depth 2 aggregate of a customer's orders and their products, against Featuretools and fastdfs."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal

import hitherto as ht
from benchmarks import data
from benchmarks.processes import REPOSITORY_ROOT, install_peer, measure_process, run_process, write_script
from benchmarks.projects import clear_warehouse, declare_view, write_project, write_tables
from benchmarks.results import Comparison
from benchmarks.timing import TIME_LIMIT_SECONDS, time_warm_calls

CUSTOMER_COUNT = 20_000
PRODUCT_COUNT = 2_000
ORDER_COUNT = 500_000
GRID_CUTOFF_COUNT = 24
REQUEST_COUNT = 200_000
SAMPLE_REQUEST_COUNT = 200  # Featuretools filters the tables for each cutoff, so `REQUEST_COUNT` would take hours

PEER_SCRIPT_PATH = REPOSITORY_ROOT / "benchmarks" / "peers" / "deep_features.py"
PEER_REQUIREMENTS = "featuretools==1.31.*", "fastdfs==1.2.*", "pandas==2.3.*", "setuptools<81"
OUTPUT_PATH = "output.parquet"

FEATURES = {"count": "ht.count()"} | {
    f"{aggregate}_{column}": f"ht.{aggregate}({column!r})"
    for aggregate in ("sum", "mean", "min", "max", "std")
    for column in ("amount", "quantity", "discount", "price", "weight")
}
DECLARATIONS = f"""
orders = ht.Source("orders", read="data/orders.parquet", key="order_id", event_time="ordered_at", known_at="ordered_at")
products = ht.Source("products", read="data/products.parquet", key="product_id", known_at=ht.ALWAYS)
{declare_view("customer", "order_products", FEATURES, entity="customer_id")}
"""
ORDER_PRODUCTS_QUERY = """
{{ config(key="order_id", event_time="ordered_at") }}
select o.*, p.price, p.weight from {{ ref("orders") }} o left join {{ ref("products") }} p using (product_id)
"""


def install_featuretools() -> Path:
    """Returns the Python executable of an environment that has Featuretools and fastdfs."""
    return install_peer("featuretools", *PEER_REQUIREMENTS) / "python"


def generate_tables(scale: float) -> data.Tables:
    """Returns a year of orders, whose customers follow Zipf(0.6), and three tables of requests."""
    random = np.random.default_rng(0)
    customer_count, product_count, order_count, request_count = (
        data.scale_count(count, scale) for count in (CUSTOMER_COUNT, PRODUCT_COUNT, ORDER_COUNT, REQUEST_COUNT)
    )
    weights = random.permutation(np.arange(1, customer_count + 1) ** -0.6)
    orders = {
        "order_id": np.arange(order_count),
        "customer_id": random.choice(customer_count, order_count, p=weights / weights.sum()),
        "product_id": random.integers(product_count, size=order_count),
        "ordered_at": np.sort(data.generate_timestamps(random, order_count)),
        "amount": random.exponential(50, order_count),
        "quantity": random.integers(1, 100, order_count),
        "discount": pa.array(random.random(order_count), mask=random.random(order_count) < 0.2),
    }
    price, weight = random.exponential(10, (2, product_count))
    grid_cutoffs = data.START_TIME + np.arange(1, GRID_CUTOFF_COUNT + 1) * 15 * data.MICROS_PER_DAY
    grid = {
        "request": np.arange(customer_count * GRID_CUTOFF_COUNT),
        "customer_id": np.tile(np.arange(customer_count), GRID_CUTOFF_COUNT),
        "cutoff": np.repeat(grid_cutoffs, customer_count),
    }
    distinct_cutoffs = {
        "request": np.arange(request_count),
        "customer_id": random.integers(customer_count, size=request_count),
        "cutoff": data.generate_timestamps(random, request_count),
    }
    return {
        "customers": pa.table({"customer_id": np.arange(customer_count)}),
        "products": pa.table({"product_id": np.arange(product_count), "price": price, "weight": weight}),
        "orders": pa.table(orders),
        "grid": pa.table(grid),
        "distinct_cutoffs": pa.table(distinct_cutoffs),
        "sample": pa.table(distinct_cutoffs).slice(0, data.scale_count(SAMPLE_REQUEST_COUNT, scale)),
    }


def convert_column_name(peer_name: str) -> str:
    """Returns our name for a peer's column, such as `customer__max_price` for `MAX(orders.products.price)`."""
    if "COUNT(orders)" in peer_name:
        return "customer__count"
    match = re.search(r"([A-Z]+)\(.*\.(\w+)\)", peer_name)
    return f"customer__{match[1].lower()}_{match[2]}" if match else peer_name


def assert_equal_output(path: Path, expected: pl.DataFrame) -> None:
    """Checks that the file has the same features as `expected`, and no others. SQL's sum of no values is null."""
    actual = pl.read_parquet(path).rename(convert_column_name).sort("request")
    actual = actual.with_columns(pl.col("^customer__sum_.*$").fill_null(0))
    actual, expected = (frame.drop("customer_id", "cutoff", strict=False) for frame in (actual, expected))
    assert_frame_equal(actual, expected, check_column_order=False, check_dtypes=False, rel_tol=1e-9, abs_tol=1e-6)


def measure_peer(library: str, requests_path: str, directory: Path) -> tuple[float, float]:
    """Returns the minimum seconds of the whole process and of the features alone. A slow peer runs only once."""
    python = install_featuretools()
    command = [python, "-P", PEER_SCRIPT_PATH, library.lower(), requests_path, OUTPUT_PATH]
    runs = [run_process(command, directory)]
    if runs[0].seconds < 2 * TIME_LIMIT_SECONDS:
        runs.append(run_process(command, directory))
    return min(run.seconds for run in runs), min(float(run.stdout.split()[-1]) for run in runs)


def compare_with_peers(directory: Path, table_name: str, shape: str, libraries: list[str]) -> Iterator[Comparison]:
    """Measures the requests in the table `table_name`, which `shape` describes."""
    requests_path = f"data/{table_name}.parquet"
    setup = "import polars as pl\nimport hitherto as ht\nstore = ht.Store('.')"
    write_output = f"store.features(pl.read_parquet({requests_path!r}), 'customer').write_parquet({OUTPUT_PATH!r})"
    command = write_script(directory / "build_and_retrieve.py", setup, "store.build()", write_output)
    raw_seconds = measure_process(command, directory, partial(clear_warehouse, directory)).seconds
    built_seconds = measure_process(write_script(directory / "retrieve.py", setup, write_output), directory).seconds

    requests = pl.read_parquet(directory / requests_path)
    retrieve = partial(ht.Store(directory).features, requests, "customer")
    call_seconds, expected = time_warm_calls(retrieve), retrieve()
    assert_equal_output(directory / OUTPUT_PATH, expected)

    description = f"{len(FEATURES)} features, {len(requests):,} rows {shape}"
    for library in libraries:
        peer_process_seconds, peer_call_seconds = measure_peer(library, requests_path, directory)
        assert_equal_output(directory / OUTPUT_PATH, expected)
        yield Comparison(f"{description}: in process", call_seconds, library, peer_call_seconds)
        yield Comparison("the same as a whole process", built_seconds, library, peer_process_seconds)
        yield Comparison("the same with the build, from raw files", raw_seconds, library, peer_process_seconds)


def measure_deep_features(directory: Path, scale: float) -> Iterator[Comparison]:
    write_tables(directory, generate_tables(scale))
    write_project(directory, DECLARATIONS, {"order_products": ORDER_PRODUCTS_QUERY})
    yield from compare_with_peers(directory, "grid", f"at {GRID_CUTOFF_COUNT} cutoffs", ["Featuretools", "fastdfs"])
    yield from compare_with_peers(directory, "distinct_cutoffs", "with distinct cutoffs", ["fastdfs"])
    yield from compare_with_peers(directory, "sample", "with distinct cutoffs", ["Featuretools", "fastdfs"])

"""Selection keeps columns that help on later rows, and drops those that only fit earlier ones."""

import numpy as np
import polars as pl
import pytest

from hitherto.suggestion.candidates import Candidate
from hitherto.suggestion.samples import Sample
from hitherto.suggestion.screening import bin_values
from hitherto.suggestion.selection import Selector
from hitherto.suggestion.validation import Validator

pytestmark = pytest.mark.slow

ROW_COUNT = 1500
DAYS = np.arange(ROW_COUNT) // 10


def select_columns(columns, labels, request_columns=()):
    """Returns the names of the kept columns, and the reason for each of the others."""
    cutoffs = pl.Series("cutoff", DAYS).cast(pl.Datetime("us"))
    validator = Validator(Sample(cutoffs.to_frame(), pl.Series(labels), DAYS))
    candidates = {Candidate("view", name, name, 0): bin_values(pl.Series(values)) for name, values in columns.items()}
    selector = Selector(validator, [bin_values(pl.Series(values)) for values in request_columns], 40, 1)
    selection = selector.select_features(candidates, 60, lambda *_: None)
    reasons = {candidate.name: reason for candidate, reason in selection.reasons.items()}
    return [candidate.name for candidate in selection.kept], reasons


def generate_noise(random, column_count):
    return {f"noise_{index}": random.normal(size=ROW_COUNT) for index in range(column_count)}


def test_signals_are_kept_and_noise_is_not():
    random = np.random.default_rng(0)
    strong, weak, error = random.normal(size=(3, ROW_COUNT))
    columns = generate_noise(random, 30) | {"weak": weak, "strong": strong}
    selected_names, _ = select_columns(columns, 2 * strong + weak + error / 2)
    assert selected_names == ["strong", "weak"]


def test_a_column_whose_effect_reverses_is_dropped():
    random = np.random.default_rng(0)
    steady, reversing, error = random.normal(size=(3, ROW_COUNT))
    labels = steady + np.where(DAYS < 60, 2, -0.5) * reversing + error / 2
    selected_names, _ = select_columns({"steady": steady, "reversing": reversing}, labels)
    assert selected_names == ["steady"]


def test_each_screening_step_gives_its_reason():
    random = np.random.default_rng(0)
    signal, error = random.normal(size=(2, ROW_COUNT))
    columns = {"signal": signal, "scaled": signal * 3, "running_total": DAYS + error, "one": np.ones(ROW_COUNT)}
    selected_names, reasons = select_columns(columns, signal + DAYS / 50)
    assert selected_names == ["signal"]
    assert reasons["scaled"] == "near-duplicate of view__signal"
    assert reasons["running_total"] == "drifts out of its earlier range"
    assert reasons["one"] == "constant"


def test_each_class_gets_the_column_that_separates_it():
    random = np.random.default_rng(0)
    first, second = random.normal(size=(2, ROW_COUNT))
    labels = np.where(first > 0.7, "a", np.where(second > 0.5, "b", "c"))
    selected_names, _ = select_columns(generate_noise(random, 10) | {"first": first, "second": second}, labels)
    assert sorted(selected_names) == ["first", "second"]


def test_a_column_that_adds_to_the_request_outranks_one_that_repeats_it():
    random = np.random.default_rng(0)
    requested, other, error = random.normal(size=(3, ROW_COUNT))
    columns = {"repeated": requested + error / 2, "other": other}
    selected_names, _ = select_columns(columns, 2 * requested + other, [requested])
    assert selected_names[0] == "other"


def test_nothing_is_kept_if_every_column_is_constant():
    assert select_columns({"one": np.ones(ROW_COUNT)}, DAYS % 2 == 0)[0] == []

"""Refuses to evaluate features before their `selected_until`: their selection has seen the labels up to that time."""

from hitherto.core import times
from hitherto.datasets.plan import DatasetPlan
from hitherto.errors import DeclarationError
from hitherto.project.declarations.base import Declaration
from hitherto.project.declarations.models import Model


def find_latest_selection(dataset_plan: DatasetPlan) -> tuple[int, Declaration] | None:
    """Returns the latest `selected_until` among the views that the dataset reads in any way, and that view."""
    tables = dataset_plan.project.resolve_tables(
        dataset_plan.tables + [view.name for view in dataset_plan.retrieval.declarations if isinstance(view, Model)]
    )
    stored_views = [table.view for table in tables if isinstance(table, Model) and table.view]
    selections = [
        (times.parse_timestamp(selected_until, dataset_plan.zone), view)
        for view in (*dataset_plan.retrieval.declarations, *stored_views)
        if (selected_until := getattr(view, "selected_until", None)) is not None
    ]
    return max(selections, key=lambda selection: selection[0], default=None)


def get_selection_time(dataset_plan: DatasetPlan) -> int:
    """Returns the earliest time at which the dataset's features may be evaluated."""
    selection = find_latest_selection(dataset_plan)
    return times.BEGINNING if selection is None else selection[0]


def check_selection_time(dataset_plan: DatasetPlan, timestamp: int, description: str) -> None:
    """Raises if `timestamp`, which the message calls `description`, is before a feature's `selected_until`."""
    selection = find_latest_selection(dataset_plan)
    if selection is not None and timestamp < selection[0]:
        time, selected_until = (times.to_datetime(value, dataset_plan.zone) for value in (timestamp, selection[0]))
        raise DeclarationError(
            f"{description} is {time}, before selected_until={selected_until} of {selection[1].title}. Its features "
            "were selected with labels known up to then, so earlier scores would be too high. Use a time from "
            "selected_until on, or suggest features with an earlier until=."
        )

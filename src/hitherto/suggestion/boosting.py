"""Boosts small trees on random subsets of the columns, and credits each split to its column.

scikit-learn's boosters cannot weight the choice of columns or score a split on other rows, so the loop is here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sklearn
from sklearn.tree import DecisionTreeRegressor

from hitherto.suggestion.screening import Bins
from hitherto.suggestion.validation import Fold

_TOTAL_LEARNING_RATE = 8.0  # summed over the trees
_MAX_LEARNING_RATE = 0.15
_LEAF_COUNT = 8
_MAX_COLUMNS_PER_TREE = 60
_MIN_COLUMNS_PER_TREE = 4
_MAX_ROWS_PER_TREE = 3_000
_MIN_LEAF_ROWS = 5


class Gains(NamedTuple):
    """For each column, how much its splits reduce the mean squared error."""

    train: np.ndarray
    test: np.ndarray  # negative where the test rows contradict the splits


@dataclass(frozen=True)
class Booster:
    """`matrix` has a row for each column, and a tree gets a column with a probability proportional to its weight."""

    matrix: Bins
    weights: np.ndarray
    targets: np.ndarray
    tree_count: int

    def measure_gains(self, fold: Fold) -> Gains:
        """Fits the trees on the training rows of `fold`."""
        train, test = fold.train, fold.test
        random = np.random.default_rng(len(train))
        column_count, probabilities = len(self.matrix), self.weights / self.weights.sum()
        subset_size = min(np.clip(column_count // 4, _MIN_COLUMNS_PER_TREE, _MAX_COLUMNS_PER_TREE), column_count)
        learning_rate = min(_TOTAL_LEARNING_RATE / self.tree_count, _MAX_LEARNING_RATE)
        residuals = self.targets - self.targets[train].mean(axis=0)
        gains = Gains(np.zeros(column_count), np.zeros(column_count))
        for _ in range(self.tree_count):
            columns = random.choice(column_count, subset_size, replace=False, p=probabilities)
            rows = random.choice(train, min(len(train) // 2, _MAX_ROWS_PER_TREE), replace=False)
            inputs = self.matrix[columns].astype(np.float32).T
            tree = _fit_tree(inputs[rows], residuals[rows])
            leaves = tree.apply(inputs, check_input=False)
            gains.train[columns] += _credit_splits(tree, leaves[rows], residuals[rows])
            gains.test[columns] += _credit_splits(tree, leaves[test], residuals[test])
            residuals -= learning_rate * tree.tree_.value[leaves, :, 0]
        return gains


def _fit_tree(inputs: np.ndarray, residuals: np.ndarray) -> DecisionTreeRegressor:
    leaf_rows = max(len(inputs) // 40, _MIN_LEAF_ROWS)
    tree = DecisionTreeRegressor(max_leaf_nodes=_LEAF_COUNT, min_samples_leaf=leaf_rows, random_state=0)
    with sklearn.config_context(skip_parameter_validation=True):
        return tree.fit(inputs, residuals, check_input=False)


def _credit_splits(tree: DecisionTreeRegressor, leaves: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Returns, for each column, the covariance of `residuals` with the change that its splits make to a prediction."""
    nodes, credits = tree.tree_, np.zeros(tree.n_features_in_)
    values = nodes.value[:, :, 0]
    deviations = (residuals - residuals.mean(axis=0)) / len(leaves)
    totals = np.array([np.bincount(leaves, column, nodes.node_count) for column in deviations.T]).T
    for parent in np.flatnonzero(nodes.children_left >= 0)[::-1]:  # a child's index is greater than its parent's
        children = [nodes.children_left[parent], nodes.children_right[parent]]
        totals[parent] = totals[children].sum(axis=0)
        credits[nodes.feature[parent]] += (totals[children] * (values[children] - values[parent])).sum()
    return credits

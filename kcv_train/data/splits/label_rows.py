"""The labels of multi-label data: a sparse row of 0 and 1 for each example."""

import numpy as np
from scipy import sparse


def of(classes: np.ndarray, counts: np.ndarray | None, class_count: int) -> sparse.csr_array:
    """`classes` are those of all examples, end to end. Without `counts`, each example has one."""
    counts = np.ones(len(classes), np.int64) if counts is None else counts
    starts = np.concatenate([[0], np.cumsum(counts)])
    rows = sparse.csr_array(
        (np.ones(len(classes), bool), classes.copy(), starts), (len(counts), class_count)
    )
    rows.sum_duplicates()
    return rows.astype(np.uint8)


def classes_in(rows: sparse.csr_array, position: int) -> np.ndarray:
    return rows.indices[rows.indptr[position] : rows.indptr[position + 1]]

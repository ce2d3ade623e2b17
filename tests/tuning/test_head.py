import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from pharia_host.tuning.head import fit_head, option_texts
from pharia_host.tuning.signature import Option


def test_a_head_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    centres = random.normal(size=(5, 32)).astype(np.float32)
    labels = random.choice(5, 200, p=[0.6, 0.2, 0.1, 0.05, 0.05])
    vectors = (3 + centres[labels] + 2 * random.normal(size=(200, 32))).astype(np.float32)
    head = fit_head(vectors, labels.tolist(), 3 + centres)

    x = np.concatenate([vectors, 3 + centres])
    standard = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0).sum())
    theirs = LogisticRegression(C=30, class_weight="balanced", tol=1e-8, max_iter=1000)
    theirs.fit(standard, [*labels, *range(5)])
    assert head.predict(x) == pytest.approx(theirs.predict_proba(standard), abs=0.002)


def test_a_head_needs_no_case_and_survives_equal_ones():
    options = np.eye(3, dtype=np.float32)
    assert fit_head(np.zeros(0), [], options).predict(options).argmax(axis=1).tolist() == [0, 1, 2]
    same = np.ones((2, 3), np.float32)
    assert fit_head(same, [0, 1], same).predict(same[0]) == pytest.approx([0.5, 0.5])


def test_options_are_read_as_words():
    options = [Option("card_arrival"), Option("TopUp", "Adding money"), Option(None)]
    assert option_texts(options) == ["card arrival", "top up: Adding money", "none"]

"""scikit-learn's models as skl2onnx writes them, against ONNX Runtime."""

import numpy as np
import pytest

import shortrt as srt

from onnx_support import floats, made, reference

pytestmark = [pytest.mark.slow, pytest.mark.needs_compiler]
skl2onnx = pytest.importorskip("skl2onnx")
X = floats(150, 5)
TARGETS = {"two": (X[:, 0] * X[:, 1] > 0) * 7, "four": X[:, :4].argmax(1) * 3, "number": X[:, 0] * X[:, 2]}


def models():
    from sklearn import ensemble, impute, linear_model, naive_bayes, neighbors, neural_network, preprocessing, svm
    from sklearn.pipeline import make_pipeline

    return {
        "scaled logistic": make_pipeline(
            impute.SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
        ),
        "binned ridge": make_pipeline(
            preprocessing.Normalizer(), preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), linear_model.Ridge()
        ),
        "forest": ensemble.RandomForestClassifier(9),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=9),
        "extra trees": ensemble.ExtraTreesRegressor(9),
        "svc": svm.SVC(),
        "svc with probabilities": svm.SVC(kernel="poly", probability=True),
        "svr": svm.SVR(),
        "neighbours": neighbors.KNeighborsClassifier(3),
        "bayes": naive_bayes.GaussianNB(),
        "perceptron": neural_network.MLPClassifier(8, max_iter=5),
    }


CASES = [
    *((name, "two") for name in ("scaled logistic", "forest", "boosting", "svc", "perceptron")),
    *((name, "four") for name in ("forest", "boosting", "svc", "svc with probabilities", "neighbours", "bayes")),
    *((name, "number") for name in ("binned ridge", "extra trees", "svr")),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "target"), CASES)
def test_a_model(name, target, device, tmp_path):
    if device.uri != "local-task" and (name, target) != ("forest", "four"):
        pytest.skip("only trees are walked in another way there")
    np.random.seed(0)
    source = skl2onnx.to_onnx(models()[name].fit(X, TARGETS[target]), X[:1]).SerializeToString()
    (tmp_path / "model.onnx").write_bytes(source)
    vmfb = srt.compile(tmp_path / "model.onnx", device)
    assert made(vmfb).verdict == "match"
    for x in (floats(300, 5), floats(1, 5)):
        x[::7, 2] = np.nan if name in ("forest", "scaled logistic") else x[::7, 2]
        results = srt.load(vmfb, device)(x)
        for ours, theirs in zip(
            results if isinstance(results, tuple) else [results], reference(source).run(None, {"X": x}), strict=True
        ):
            theirs = np.float32([list(row.values()) for row in theirs]) if isinstance(theirs, list) else theirs
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=2e-4, strict=True)

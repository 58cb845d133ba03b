import pickle

from tensorway import MissingExtraError


def test_a_missing_extra_is_named_even_from_a_worker_process():
    error = pickle.loads(pickle.dumps(MissingExtraError("This", "torch")))
    assert isinstance(error, ImportError)
    assert str(error) == "This needs the 'torch' extra. In Tensorway's source folder, run: pip install '.[torch]'"

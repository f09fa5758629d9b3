from tests.serving.conftest import bundle, held_out, trained  # noqa: F401

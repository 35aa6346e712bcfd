import os

if os.environ.get("SYNCGUARD_TEST_OLDER_TORCH"):
    from tests import older_torch  # noqa: F401

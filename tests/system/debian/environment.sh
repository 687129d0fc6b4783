# What each run of pytest in the guest starts with.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 BACKENDS=container CI=true TEST_CACHES=$HOME/caches
export SANDROOM_RUNSC=unused SANDROOM_POOL=0
pytest="/home/user/venv/bin/python -m pytest -q -p no:cacheprovider -p pytest_timeout --tb=short"
# The files that have tests marked cgroup_v2. Collecting the others would take minutes.
marked="conformance/test_limits.py conformance/test_sleep_and_usage.py integration/test_lifecycle.py"
cd /project/tests

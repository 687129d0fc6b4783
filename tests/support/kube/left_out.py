"""The conformance tests that cannot run through a cluster, by module, fixture or start of name."""

LEFT_OUT = {
    "the server must share the test's loopback": """
        servers test_egress test_secrets test_ports test_traffic_to_an_exposed_port
        test_host_listeners_are_unreachable
    """,
    "the server must share the test's files": """
        test_mounts fresh_home test_host_files_are_absent_until_mounted test_a_snapshots_symlink
    """,
    "the test's cluster reaches no package index": """
        test_packages test_figures_and_data_frames test_numpy_fits test_two_forks_draw
    """,
    "it changes the server's settings": "restart",
    "cgroup v1 lets only the machine's root move a forked interpreter": "test_preload",
}


def why_left_out(test):
    parts = {test.definition.path.stem, *test.fixturenames}
    for reason, names in LEFT_OUT.items():
        if any(name in parts or test.function.__name__.startswith(name) for name in names.split()):
            return reason
    return None

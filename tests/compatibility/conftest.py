from support.commands import command, shared_client  # noqa: F401

collect_ignore = ["release_1_0"]  # test_frozen_plugin.py installs the plugin, and runs its tests

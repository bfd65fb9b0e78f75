"""Installs a plugin for one test, through a real entry point."""

import textwrap


def install_plugin(folder, name, source):
    """Returns the folder to put on the module path."""
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    metadata = folder / f"{name}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[mmcore]\n{name} = {name}\n")
    return str(folder)

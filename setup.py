"""Installs the start-up hook's .pth file, which pyproject.toml has no way to declare."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupHook(build_py):
    def run(self):
        super().run()
        # An editable wheel ships `install_lib` and ignores `build_lib`.
        install = self.get_finalized_command("install")
        root = Path(install.install_lib if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        (root / "alibi_startup.pth").write_text("import _alibi_startup; _alibi_startup.arm()\n")


setup(cmdclass={"build_py": BuildWithStartupHook})

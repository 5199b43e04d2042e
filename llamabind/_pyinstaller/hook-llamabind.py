"""Collect what PyInstaller cannot find by itself: lazy imports, the library folder and plug-ins."""

from PyInstaller.utils.hooks import (
    collect_data_files,
    collect_dynamic_libs,
    collect_entry_point,
    collect_submodules,
    copy_metadata,
)

datas, plugins = collect_entry_point("llamabind.backends")
datas += copy_metadata("llamabind", recursive=True)  # llguidance reads its own version on import
hiddenimports = [
    "_cffi_backend",
    *plugins,
    *collect_submodules(
        "llamabind", lambda name: "._pyinstaller" not in name and ".server" not in name
    ),
]
binaries = []
for package in ("llamabind", *plugins):
    binaries += collect_dynamic_libs(package, search_patterns=["*.so", "*.dylib", "*.dll"])
    datas += collect_data_files(package, includes=["**/build.json", "**/licenses/*"])

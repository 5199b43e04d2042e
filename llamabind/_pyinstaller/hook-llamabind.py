"""What PyInstaller's analysis cannot see: our lazy imports, and the library folder."""

from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, collect_submodules

hiddenimports = [
    "_cffi_backend",
    *collect_submodules(
        "llamabind", lambda name: "._pyinstaller" not in name and ".server" not in name
    ),
]
binaries = collect_dynamic_libs("llamabind", search_patterns=["*.so", "*.dylib", "*.dll"])
datas = collect_data_files("llamabind", includes=["**/build.json", "**/licenses/*"])

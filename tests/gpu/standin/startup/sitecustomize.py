"""Python runs this at start-up. It installs the stand-in in a process at the moment that the process imports torch."""

import ctypes
import os
import sys
from importlib.util import find_spec


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        sys.meta_path.insert(0, self)  # this may be only a look, with the import still to come
        import_torch = spec.loader.exec_module

        def import_with_standin(module):
            ctypes.CDLL(os.environ["STANDIN_LIBRARY"], ctypes.RTLD_GLOBAL)  # before torch first looks for CUDA
            import_torch(module)
            from tests.gpu.standin.installing import install

            install()

        spec.loader.exec_module = import_with_standin
        return spec


sys.meta_path.insert(0, TorchFinder())

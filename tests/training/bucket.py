"""A stand-in for Google Cloud Storage, kept in a local folder so that processes can share it.

As there, an object appears whole when it is closed and cannot be appended to, and a folder exists
only while it holds an object. Only the bucket named `bucket` may be written. As gcsfs does, a
process remembers listings until it writes.
"""

import io
import shutil
from pathlib import Path

import fsspec
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils


class Upload(io.BytesIO):
    def __init__(self, path, done):
        super().__init__()
        self.path, self.done = path, done

    def close(self):
        if not self.closed:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(self.getvalue())
            self.done()
        super().close()


class Buckets(fsspec.AbstractFileSystem):
    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, root):
        super().__init__()
        self.root = Path(root)

    def local(self, path):
        return self.root / self._strip_protocol(path)

    def info(self, path, **_):
        name, local = self._strip_protocol(path), self.local(path)
        if local.is_file():
            return {"name": name, "type": "file", "size": local.stat().st_size}
        if name == "bucket" or any(inner.is_file() for inner in local.rglob("*")):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def ls(self, path, detail=True, **_):
        if (listing := self.dircache.get(path)) is None:
            listing = self.dircache[path] = self._list(path)
        return listing if detail else [info["name"] for info in listing]

    def _list(self, path):
        if (info := self.info(path))["type"] == "file":
            names = [info["name"]]
        else:
            names = [f"{info['name']}/{inner.name}" for inner in self.local(path).glob("*")]
        return list(map(self.info, filter(self.exists, names)))

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            return io.BytesIO(self.local(path).read_bytes())
        assert mode == "wb", "objects cannot be changed"
        if not path.startswith("bucket/"):
            raise RuntimeError("Anonymous caller does not have storage.objects.create access, 401")
        return Upload(self.local(path), self.invalidate_cache)

    def cp_file(self, source, destination, **_):
        self.pipe_file(destination, self.cat_file(source))

    def rm(self, path, recursive=False, **_):
        self.info(path)
        local = self.local(path)
        shutil.rmtree(local) if recursive and local.is_dir() else local.unlink()
        self.invalidate_cache()


def serve(root, patch):
    """Sends `gs://` to `root`, for etils and for Orbax, which has clients of its own."""
    buckets = Buckets(root)

    def kvstore(path):
        return {"driver": "file", "path": f"{root}/{str(path).removeprefix('gs://')}"}

    patch.setattr(gpath, "_is_tf_installed", lambda: False)
    patch.setattr(type(backend.fsspec_backend), "_get_filesystem", lambda *_: buckets)
    patch.setattr(gcs_utils, "get_kvstore_for_gcs", kvstore)
    patch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda _: False)
    patch.setattr(gcs_utils, "is_zonal_bucket", lambda _: False)
    return Path(root) / "bucket"

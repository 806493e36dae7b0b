"""Writes local files, atomically where that is possible.

A reader should never see half a file, so ``Staged`` writes a temporary file in the target's folder and
renames it at commit.

Some targets cannot be replaced by a rename. ``InPlace`` writes straight to pipes, devices and paths such as
/dev/stdout, and also serves plain appends. ``Spooled`` serves a writable file whose folder forbids replacing
it. Neither of the two can check ``if_version`` at commit, so a conditional write is either staged or refused.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import shutil
import stat
import tempfile
import time
import warnings
from typing import IO

from modfs.plugin import AppendRequest, FileChangedError, Info, Upload, WriteRequest
from modfs_plugins.local.files import best_effort, check_version, describe, folder_lock

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)
_MAX_LINKS = 40


class _FileUpload(Upload):
    file: io.FileIO

    def write(self, data: memoryview) -> None:
        while data:
            data = data[os.write(self.file.fileno(), data) :]

    def abort(self) -> None:
        self.file.close()


class InPlace(_FileUpload):
    in_place = True

    def __init__(self, path: str, mode: str) -> None:
        self.file = io.FileIO(path, mode)

    def commit(self) -> Info:
        with self.file:
            return describe(os.fstat(self.file.fileno()))


class AfterSync(InPlace):
    """Appends in place to the file that ``sync`` published, and truncates it again on abort.

    Staging a copy each time would make a series of syncs take quadratic time.
    """

    in_place = False

    def __init__(self, path: str, base: Info) -> None:
        check_version(path, base.version)
        super().__init__(path, "a")
        self._published, self._added = base.size or 0, 0

    def write(self, data: memoryview) -> None:
        while data:  # A write that fails half way, as on a full disk, must be counted too.
            self._added += (count := os.write(self.file.fileno(), data))
            data = data[count:]

    def commit(self) -> Info:
        os.fsync(self.file.fileno())
        if not os.fstat(self.file.fileno()).st_nlink:
            raise FileChangedError(errno.ESTALE, "the file was replaced or deleted after sync")
        return super().commit()

    def abort(self) -> None:
        with self.file:
            # If the file is longer than our own writes made it, truncating would cut off another's append.
            if os.fstat(self.file.fileno()).st_size == self._published + self._added:
                self.file.truncate(self._published)


class Staged(_FileUpload):
    """Writes to a temporary file, and renames it over the target at commit.

    On Linux the file has no name until commit, so a killed process leaves nothing behind. A resumable
    download instead uses a name derived from the target's, so that a later run can find it.
    """

    def __init__(self, path: str, request: WriteRequest, mode: int, access_from: str | None) -> None:
        """The file gets the owner and permissions of ``access_from``, or else is made with ``mode``."""
        self._path, self._request, self._folder = path, request, path[: path.rfind("/") + 1]
        self._temporary = f"{self._folder}.modfs-{os.urandom(8).hex()}.tmp"
        old = None
        if access_from:
            with contextlib.suppress(FileNotFoundError):  # Another process may just have deleted it.
                old = os.stat(access_from)
        mode = 0o600 if old else mode
        descriptor = None
        self._is_named = True
        if request.is_resumable:
            folder, name = os.path.split(path)
            kept = os.path.join(folder, f".modfs-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}.part")
            if (descriptor := _claim(kept, mode)) is not None:
                self._temporary = kept
        if descriptor is None and hasattr(os, "O_TMPFILE"):
            with best_effort:
                os.stat("/proc/self/fd")  # commit needs this to give the file a name.
                descriptor = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, mode)
                self._is_named = False
        if descriptor is None:
            descriptor = os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
        self.file = io.FileIO(descriptor, "w")
        if access_from and old:
            _inherit_access(access_from, old, descriptor)

    def commit(self) -> Info:
        descriptor, request = self.file.fileno(), self._request
        # The file system's timestamps are coarse and inodes are reused, so two writes could get the same
        # version. Setting a precise mtime tells them apart.
        with best_effort:
            now = time.time_ns()
            os.utime(descriptor, ns=(now, now if request.mtime is None else round(request.mtime * 1e9)))
        os.fsync(descriptor)
        info = describe(os.fstat(descriptor))
        if self._is_named or request.if_version is not None or not self._claim_name():
            with folder_lock(self._path, required=request.if_version is not None):
                check_version(self._path, request.if_version)
                if not self._is_named:
                    self._link(self._temporary)
                    self._is_named = True
                self._move_into_place()
                self._is_named = False
        with best_effort:  # Some file systems cannot sync a folder.
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        self.file.close()
        return info

    def _link(self, path: str) -> None:
        # Passing src_dir_fd makes Python call linkat, which can follow the link in /proc. The value of
        # src_dir_fd is ignored, because the path is absolute.
        descriptor = self.file.fileno()
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)

    def _claim_name(self) -> bool:
        """Gives the file its name if that is free. It replaces nothing, and so needs no lock."""
        try:
            self._link(self._path)
        except FileExistsError:
            return False
        return True

    def _move_into_place(self) -> None:
        try:
            move(self._temporary, self._path, exclusive=self._request.exclusive)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            with open(self._temporary, "rb") as staged:
                _overwrite(self._path, staged, "is a mount point")
            os.unlink(self._temporary)

    def abort(self) -> None:
        try:
            # The file is unlinked before it is closed, because closing releases a resumable download's lock.
            if self._is_named:
                self._is_named = False
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._temporary)
        finally:
            self.file.close()


def _claim(path: str, mode: int) -> int | None:
    """Opens or makes the file of a resumable download. Returns None if it is in use, or is not our own."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        on_failure.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(descriptor)
        is_ours = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and status.st_nlink == 1
        # The process that held the lock may have just published this very file, by renaming it.
        if is_ours and os.path.samestat(status, os.lstat(path)):
            on_failure.pop_all()
            return descriptor
    return None


class Spooled(_FileUpload):
    """Writes a file that may be overwritten but not replaced by a rename.

    The data is spooled to a temporary file, so the old content stays until the new content is complete.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.file = tempfile.TemporaryFile(buffering=0)

    def commit(self) -> Info:
        with self.file:
            self.file.seek(0)
            _overwrite(self._path, self.file, "cannot be replaced in its folder")
        return describe(os.stat(self._path))


def _inherit_access(path: str, old: os.stat_result, descriptor: int) -> None:
    """Copies the old file's owner, mode, ACL and user attributes, as far as the system permits."""
    # If the owner cannot be set, the second try (-1) sets only the group.
    for owner in (old.st_uid, -1):
        with best_effort:
            os.fchown(descriptor, owner, old.st_gid)
            break
    with best_effort:
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    with best_effort, contextlib.suppress(AttributeError):
        for name in os.listxattr(path):
            if name == "system.posix_acl_access" or name.startswith("user."):
                os.setxattr(descriptor, name, os.getxattr(path, name))


def move(source: str, target: str, *, exclusive: bool) -> None:
    if not exclusive:
        os.replace(source, target)
        return
    before = os.lstat(source)
    is_directory = stat.S_ISDIR(before.st_mode)
    if not is_directory:
        try:
            # Unlike a rename, a link fails if the target exists.
            os.link(source, target, follow_symlinks=False)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
        else:
            _drop_old_name(source, target, before)
            return
    # A hard link is not possible here, so an empty placeholder claims the name and is then replaced.
    if is_directory:
        os.mkdir(target)
    else:
        os.close(os.open(target, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    try:
        os.replace(source, target)
    except OSError:
        if is_directory:
            os.rmdir(target)
        else:
            os.unlink(target)
        raise


def _drop_old_name(source: str, target: str, moved: os.stat_result) -> None:
    """Finishes a move that has linked the file to its new name, or undoes it."""
    try:
        # If another program has replaced the source meanwhile, its new file stays.
        if os.path.samestat(os.lstat(source), moved):
            os.unlink(source)
    except OSError:
        # Another move may have taken the source first, and only one of the two may succeed.
        os.unlink(target)
        raise


def _names_a_descriptor(path: str) -> bool:
    """Says whether the path leads into /dev/fd, /proc or /sys, as /dev/stdout does.

    Such a path may end at a regular file that the shell holds open, so a rename must not replace it.
    """
    for _ in range(_MAX_LINKS):
        folder = os.path.realpath(os.path.dirname(path) or ".")
        if folder == "/dev/fd" or folder.startswith(("/proc/", "/sys/")):
            return True
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return False


def _overwrite(path: str, content: IO[bytes], why: str) -> None:
    warnings.warn(
        f"{path} {why}, so a reader may see it while it is overwritten", RuntimeWarning, stacklevel=2
    )
    with open(path, "wb") as file:
        shutil.copyfileobj(content, file)


def _is_guarded_by_sticky_bit(path: str, old: os.stat_result) -> bool:
    folder = os.stat(os.path.dirname(path))
    return bool(folder.st_mode & stat.S_ISVTX) and os.geteuid() not in (0, old.st_uid, folder.st_uid)


def is_written_in_place(path: str, status: os.stat_result | None = None) -> bool:
    """Says whether the path is a pipe, a device or a descriptor, which a rename must not replace.

    A caller that has the path's ``status`` can pass it to save a stat.
    """
    try:
        return not stat.S_ISREG((status or os.stat(path)).st_mode) or _names_a_descriptor(path)
    except FileNotFoundError:
        return False


def create(path: str, request: WriteRequest, mode: int = 0o666, access_from: str | None = None) -> Upload:
    """The new file gets the permissions of ``access_from``, or of the file that it replaces, or ``mode``."""
    if request.exclusive and os.path.lexists(path):
        raise FileExistsError
    check_version(path, request.if_version)
    is_link = False
    try:
        if is_link := stat.S_ISLNK((old := os.lstat(path)).st_mode):
            old = os.stat(path)
    except FileNotFoundError:
        # realpath makes a system call for each level of the path, so it is used only for a link.
        whole = path if path.startswith("/") else os.path.join(os.getcwd(), path)
        return Staged(os.path.realpath(path) if is_link else whole, request, mode, access_from)
    if is_written_in_place(path, old):
        if request.if_version is not None:
            raise io.UnsupportedOperation("if_version needs a file that can be replaced")
        return InPlace(path, "w")
    # A rename would replace even a read-only file, so the permission is checked here.
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError
    real = os.path.realpath(path)
    with contextlib.suppress(PermissionError):
        if not _is_guarded_by_sticky_bit(real, old):
            return Staged(real, request, mode, access_from or real)
    if request.if_version is not None:
        raise io.UnsupportedOperation("if_version needs a folder in which the file can be replaced")
    return Spooled(path)


def append(path: str, request: AppendRequest) -> Upload:
    if request.base is not None:
        return AfterSync(path, request.base)
    if request.if_version is None:
        return InPlace(path, "a")
    # Appending in place could not check the version at close, so stage a longer copy.
    upload = create(path, WriteRequest(if_version=request.if_version))
    try:
        with open(path, "rb") as old:
            shutil.copyfileobj(old, upload)  # type: ignore[misc]
    except BaseException:
        upload.abort()
        raise
    return upload

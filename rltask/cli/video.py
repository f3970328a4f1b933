"""`rltask evaluate --video`: an environment's pictures, piped into ffmpeg as they come."""

import contextlib
import os
import subprocess
import tempfile
from typing import Any

import numpy as np

from rltask.checkpoint import File
from rltask.envs import layers
from rltask.errors import InvalidArgument, MissingExtra
from rltask.values import checks

_FORMATS = {
    ".mp4": "-vcodec libx264 -crf 18 -pix_fmt yuv420p",
    ".webm": "-vcodec libvpx -b:v 2M -pix_fmt yuv420p",
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
}
_LEAST_SIDE = 200


class Video(contextlib.ExitStack):
    """A film in a scratch folder, which goes when this is closed."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._suffix = os.path.splitext(path)[1].lower()
        if self._suffix not in _FORMATS:
            raise checks.refuse("--video", path, "it must end in .mp4, .webm or .gif.")
        try:
            import imageio_ffmpeg
        except ImportError:
            raise MissingExtra.of("video", "--video") from None
        for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # Or pygame looks for a screen.
            os.environ.setdefault(name, "dummy")
        self._program = imageio_ffmpeg.get_ffmpeg_exe()
        self._ffmpeg: Any = None

    def add(self, env: Any) -> None:
        frame = _picture(inner := layers.of(env)[-1])
        if self._ffmpeg is None:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            self._path = os.path.join(folder, f"video{self._suffix}")
            rate = float(getattr(inner, "metadata", {}).get("render_fps") or 30)
            options = f"-v error -f image2pipe -vcodec ppm -r {rate} -i - {_FORMATS[self._suffix]}"
            command = [self._program, *options.split(), self._path]
            self._ffmpeg = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        with contextlib.suppress(BrokenPipeError):  # `finish` reports that.
            self._ffmpeg.stdin.write(b"P6 %d %d 255 " % frame.shape[1::-1] + frame.tobytes())

    def finish(self, target: File) -> None:
        self._ffmpeg.communicate()
        if self._ffmpeg.returncode:
            raise OSError(f"ffmpeg could not make {target}, for the reason above.")
        target.make_folder()
        with open(self._path, "rb") as file:
            target.publish(file)


def _picture(env: Any) -> Any:
    """Returns uint8[height, width, 3]. Codecs want even sides, and players blur tiny ones."""
    try:
        # It was made without a render mode. Some, such as mazes, have another do their drawing.
        for own in (env, *(x for x in vars(env).values() if hasattr(x, "render_mode"))):
            vars(own)["render_mode"] = "rgb_array"
        frame = np.asarray(drawn := env.render())
        if frame.ndim != 3 or frame.shape[2] < 3:
            raise ValueError(f"its render() gave {checks.brief(drawn)}")
    except Exception as error:
        raise InvalidArgument(
            f"The environment cannot be drawn in the mode 'rgb_array': {error!r}. Install what it "
            "draws with, or leave --video out. Without a screen, MuJoCo needs MUJOCO_GL=egl or "
            "MUJOCO_GL=osmesa."
        ) from error
    frame = (frame * 255 if frame.dtype.kind == "f" else frame)[..., :3].astype(np.uint8)
    zoom = -(-_LEAST_SIDE // max(frame.shape[:2]))
    frame = frame.repeat(zoom, 0).repeat(zoom, 1)
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")

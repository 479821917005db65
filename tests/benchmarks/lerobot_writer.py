"""A writer of LeRobot datasets, which needs only PyAV and PyArrow. The lerobot package pins an older torch."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import cv2
import numpy as np

PATH_TEMPLATES = {
    "v2": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    "v3": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}
ENCODERS = {
    "av1": ("libsvtav1", {"crf": "10", "g": "2", "preset": "12"}),
    "h264": ("libx264", {"crf": "10", "g": "12", "preset": "veryfast"}),  # with B-frames
}


def write_lerobot(directory, episodes, version="v3.0", codec="h264", fps=30, episodes_per_file=3):
    """Write a dataset, and return its directory.

    :param episodes: one dict per episode, from feature names to arrays with one row per frame, the action included.
        uint8 (frames, height, width, channels) is a camera, and any other array is (frames, size).
    :param codec: "h264", "av1" (at least 64 x 64 pixels), or None for PNG images in the Parquet files.
    :param episodes_per_file: ignored for version 2, which has one file per episode.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    directory = Path(directory)
    is_version_2 = version.startswith("v2")
    templates = PATH_TEMPLATES[version[:2]]
    features = {key: _describe_feature(column, codec) for key, column in episodes[0].items()}
    video_keys = [key for key, feature in features.items() if feature["dtype"] == "video"]
    records = []
    total_frame_count = 0
    file_episodes = batched(range(len(episodes)), 1 if is_version_2 else episodes_per_file, strict=False)
    for file_index, indices in enumerate(file_episodes):
        fields = {"chunk_index": 0, "file_index": file_index, "episode_chunk": 0, "episode_index": file_index}
        tables = []
        start_frame = 0
        for episode_index in indices:
            episode = episodes[episode_index]
            length = len(next(iter(episode.values())))
            columns = {key: _make_cells(column) for key, column in episode.items() if key not in video_keys}
            columns["timestamp"] = np.float32(np.arange(length) / fps)
            columns["frame_index"] = np.arange(length)
            columns["episode_index"] = np.full(length, episode_index)
            columns["index"] = total_frame_count + np.arange(length)
            tables.append(pa.table(columns))
            record = {"episode_index": episode_index, "length": length}
            if not is_version_2:
                for prefix in ("data", *(f"videos/{key}" for key in video_keys)):
                    record |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": file_index}
                for key in video_keys:
                    record[f"videos/{key}/from_timestamp"] = start_frame / fps
                    record[f"videos/{key}/to_timestamp"] = (start_frame + length) / fps
            records.append(record)
            start_frame += length
            total_frame_count += length
        data_path = _make_parent(directory / templates["data_path"].format(**fields))
        pq.write_table(pa.concat_tables(tables), data_path, row_group_size=50)
        for key in video_keys:
            video_path = _make_parent(directory / templates["video_path"].format(video_key=key, **fields))
            write_video(video_path, [frame for index in indices for frame in episodes[index][key]], codec, fps)

    features["timestamp"] = {"dtype": "float32", "shape": [1], "names": None}
    for key in ("frame_index", "episode_index", "index"):
        features[key] = {"dtype": "int64", "shape": [1], "names": None}
    info = {"codebase_version": version, "fps": fps, "total_episodes": len(episodes), "chunks_size": 1000}
    _make_parent(directory / "meta/info.json").write_text(json.dumps({**info, **templates, "features": features}))
    if is_version_2:
        (directory / "meta/episodes.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        pq.write_table(
            pa.Table.from_pylist(records), _make_parent(directory / "meta/episodes/chunk-000/file-000.parquet")
        )
    return directory


def write_video(path, frames, codec="h264", fps=30, frame_indices=None):
    """:param frame_indices: each frame's time in frame intervals. None means consecutive frames."""
    # As root, SVT-AV1 gives its calling thread real-time priority. Every later subprocess would inherit that, and
    # their spin waits would block the machine.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(_encode_video, path, frames, codec, fps, frame_indices).result()


def _encode_video(path, frames, codec, fps, frame_indices):
    import av

    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        encoder, options = ENCODERS[codec]
        stream = container.add_stream(encoder, fps, options=options)
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for frame_index, image in zip(frame_indices or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.repeat(image, 3 // image.shape[2], axis=2), "rgb24")
            frame.pts = frame_index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _describe_feature(column, codec):
    dtype = "float32"
    if column.ndim == 4:
        dtype = "video" if codec else "image"
    return {"dtype": dtype, "shape": column.shape[1:], "names": None}


def _make_cells(column):
    if column.ndim < 4:
        return list(np.float32(column))
    return [{"bytes": cv2.imencode(".png", image[..., ::-1])[1].tobytes(), "path": None} for image in column]


def _make_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path

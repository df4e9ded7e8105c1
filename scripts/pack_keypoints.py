"""Record the keypoints family's embedded clips in the Push-T simulator.

Run it in an environment of its own; raytrain itself needs none of these packages:

    pip install gym-pusht==0.1.8 'pymunk<7'
    python scripts/pack_keypoints.py
"""

from pathlib import Path

import cv2
import numpy as np
from gym_pusht.envs import PushTEnv

PACK = Path(__file__).parents[1] / "raytrain/families/keypoints/data/pusht.npz"
# Many short clips, as in the published set: the block's pose varies far more between clips than in one.
CLIPS = 200
FRAMES = 8
FRAME_PIXELS = 32
WORLD = 512
# The simulator's own 15 is under one pixel of these frames: too faint for a short training to find.
PUSHER_RADIUS = 36
# The T reaches 77 units from its centre of gravity.
CLEARANCE = 80 + PUSHER_RADIUS


def place(env: PushTEnv, rng: np.random.Generator) -> None:
    """Put the block and the pusher at random, apart from each other."""
    env.reset(seed=0)
    [disc] = env.agent.shapes
    disc.unsafe_set_radius(PUSHER_RADIUS)
    centre = rng.uniform(100, WORLD - 100, 2)
    env.block.angle = rng.uniform(-np.pi, np.pi)
    env.block.position = tuple(centre - env.block.center_of_gravity.rotated(env.block.angle))
    pusher = centre
    while np.linalg.norm(pusher - centre) < CLEARANCE:
        pusher = rng.uniform(40, WORLD - 40, 2)
    env.agent.position = tuple(pusher)


def positions(env: PushTEnv) -> np.ndarray:
    """(x, y) of the pusher and of the block's centre of gravity, in world units."""
    return np.array([env.agent.position, env.block.local_to_world(env.block.center_of_gravity)])


def record_clip(env: PushTEnv, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    place(env, rng)
    goal, block = positions(env)
    # A pusher that always sought the block could be located from the block alone.
    aim = block + rng.normal(0, 20, 2) if rng.random() < 0.6 else rng.uniform(40, WORLD - 40, 2)
    heading = np.arctan2(*(aim - goal)[::-1])
    speed, turn = rng.uniform(20, 32), rng.normal(0, 0.05)
    frames, sites = [], []
    for _ in range(2 + FRAMES):
        heading += turn
        goal = np.clip(goal + speed * np.array([np.cos(heading), np.sin(heading)]), 40, WORLD - 40)
        image, *_ = env.step(goal)
        frames.append(cv2.resize(image, (FRAME_PIXELS, FRAME_PIXELS), interpolation=cv2.INTER_AREA))
        sites.append(positions(env))
    # The pusher spends the first two steps getting up to speed.
    return np.array(frames[2:]), np.array(sites[2:])


def main() -> None:
    env = PushTEnv(obs_type="pixels", observation_width=WORLD, observation_height=WORLD)
    rng = np.random.default_rng(0)
    frames, sites = map(np.array, zip(*(record_clip(env, rng) for _ in range(CLIPS)), strict=True))
    # -1 and 1 are the centres of the first and last pixel, as for keypoints.
    pixels = sites / WORLD * FRAME_PIXELS - 0.5
    np.savez_compressed(PACK, frames=frames, sites=(2 * pixels / (FRAME_PIXELS - 1) - 1).astype(np.float32))
    print(f"{PACK}: frames {frames.shape}, {PACK.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()

"""A script that Hydra configures from with_hydra.yaml, and that logs through `logging`."""

import logging

import hydra


@hydra.main(version_base=None, config_path=".", config_name="with_hydra")
def main(config):
    position = 1.0
    for step in range(1, config.steps + 1):
        position -= config.optimizer.lr * 2 * position
        logging.info("%s, step %d: loss=%g", config.title, step, position**2)


if __name__ == "__main__":
    main()

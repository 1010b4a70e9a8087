"""Rejax's PPO on Navix. It needs an environment of its own: `pip install rejax navix gymnax`."""

import jax
import rejax


def trainer(task, num_envs, steps, epochs, minibatch, hidden, batches=16):
    """The whole loop as one XLA program, with no evaluation."""
    frames = batches * num_envs * steps
    ppo = rejax.PPO.create(
        env=f"navix/Navix-{task}-v0",
        agent_kwargs={"hidden_layer_sizes": (hidden, hidden), "activation": "relu"},
        num_envs=num_envs,
        num_steps=steps,
        num_epochs=epochs,
        num_minibatches=num_envs * steps // minibatch,
        total_timesteps=frames,
        eval_freq=frames,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    train, state = (
        jax.jit(lambda state: ppo.train(train_state=state)),
        ppo.init_state(jax.random.key(0)),
    )

    def advance():
        jax.block_until_ready(train(state))
        return frames

    return advance

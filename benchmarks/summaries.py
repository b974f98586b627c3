"""Learned statistics beside sbi, sbijax and BayesFlow, and their memory. PEERS names fewer."""

import itertools
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import numpyro_fisher as nf
from benchmarks import harness

ROWS, BATCH, SEEDS = 10, 256, range(3)
GOALS, LIMIT = (0.39, 0.41), 25  # nats, and seconds
CUTS = (600, 800, 1000, 2000)  # of max_steps, as a peer too is stopped when it reaches a goal
RATES = (1e-3, 3e-3)  # at 1e-2 neither sbi nor sbijax does better


def mixture(y=None):
    """Whatever theta is, each column has mean 0 and variance 1."""
    shift = jnp.tanh(numpyro.sample("theta", dist.Normal())) * jnp.array([1.0, 0.0, 0.0])
    with numpyro.plate("row", ROWS):
        sign = 2 * numpyro.sample("side", dist.Bernoulli(0.5))[:, None] - 1
        numpyro.sample("y", dist.Normal(sign * shift, jnp.sqrt(1 - shift**2)).to_event(1), obs=y)


def simulate(rng, count):
    theta, y = rng.standard_normal((count, 1), "f"), rng.standard_normal((count, ROWS, 3), "f")
    shift = np.tanh(theta)
    y[..., 0] = y[..., 0] * np.sqrt(1 - shift**2) + shift * rng.choice([-1, 1], (count, ROWS))
    return theta, y


class Watch:
    """Scores a method on one test set. Its clock stands still meanwhile."""

    def __init__(self):
        self.theta, self.y = simulate(np.random.default_rng(99), 40_000)
        self.start, self.reached, self.nats = time.perf_counter(), [np.inf] * len(GOALS), -np.inf

    def is_done(self, log_density):
        now = time.perf_counter()
        found = np.ravel(log_density(self.theta, self.y)) - stats.norm.logpdf(self.theta[:, 0])
        self.seconds, self.nats = now - self.start, max(self.nats, float(found.mean()))
        self.start += time.perf_counter() - now
        for i in np.flatnonzero(self.nats >= np.array(GOALS)):
            self.reached[i] = min(self.reached[i], self.seconds)
        return self.nats >= GOALS[-1] or self.seconds > LIMIT

    def result(self):
        return {"reached": self.reached, "nats": self.nats}


def ours(seed, max_steps):
    import equinox  # noqa: F401  No method's imports are timed.
    import optax  # noqa: F401

    watch = Watch()
    method = nf.InformativeStatistic(mixture, "theta", max_steps=max_steps)
    parts = method.run(seed, np.zeros((ROWS, 3))).parts

    def log_density(theta, y):
        coded = parts.coding.encode({"theta": theta}, np.random.default_rng(0))
        posterior, _ = parts.learned.log_densities(parts.reader({"y": y}), coded)
        return posterior + np.log(np.ptp(coded) / np.ptp(theta))  # the coding is linear here

    watch.is_done(log_density)
    return watch.result()


def with_sbi(seed, rate):
    import torch
    from sbi.inference import NPE
    from sbi.neural_nets import embedding_nets, posterior_nn

    torch.manual_seed(seed)
    watch, rows = Watch(), embedding_nets.FCEmbedding(3, 32, num_hiddens=32)
    pooled = embedding_nets.PermutationInvariantEmbedding(rows, 32, "mean", 64, output_dim=1)
    network = posterior_nn("mdn", embedding_net=pooled, z_score_x="none", num_components=8)
    trainer = NPE(density_estimator=network, show_progress_bars=False)
    trainer.append_simulations(*map(torch.tensor, simulate(np.random.default_rng(seed), 100_000)))
    for epoch in itertools.count(1):
        options = {"training_batch_size": BATCH, "learning_rate": rate, "max_num_epochs": epoch}
        density = trainer.train(resume_training=epoch > 1, **options)
        with torch.no_grad():
            if watch.is_done(
                lambda theta, y, q=density: q.log_prob(torch.tensor(theta[None]), torch.tensor(y))
            ):
                return watch.result()


def with_sbijax(seed, rate):
    """Its NPE step and mixture density, after a deep set, on fresh simulations."""
    import haiku as hk
    import optax
    import sbijax
    from sbijax.nn import make_mdn

    watch, rng, mdn = Watch(), np.random.default_rng(seed), make_mdn(1, 8, (32, 32))

    key = jax.random.key(seed)

    @hk.transform
    def network(method, y, x):
        rows = hk.nets.MLP((32, 32), activation=jax.nn.silu, activate_final=True)(x)
        statistic = hk.nets.MLP((64, 64, 1), activation=jax.nn.silu)(rows.mean(1))
        params = hk.lift(mdn.init)(key, method, y=y, x=statistic)
        return mdn.apply(params, None, method, y=y, x=statistic)

    def batch():
        return dict(zip(("theta", "y"), simulate(rng, BATCH), strict=True))

    train = sbijax.npe(network).train
    optimizer = optax.chain(optax.clip_by_global_norm(2.0), optax.adam(rate))
    state = train.init_fn(optimizer, key, batch())
    step = jax.jit(lambda state, batch: train.step_fn(optimizer, key, state, batch)[1])
    log_density = jax.jit(lambda params, theta, y: network.apply(params, key, "log_prob", theta, y))
    while True:
        for _ in range(200):
            state = step(state, batch())
        params = jax.block_until_ready(state.params)
        if watch.is_done(lambda theta, y, params=params: log_density(params, theta, y)):
            return watch.result()


def with_bayesflow(seed, rate):
    os.environ["KERAS_BACKEND"] = "jax"
    import bayesflow as bf
    import keras

    keras.utils.set_random_seed(seed)
    watch, rng = Watch(), np.random.default_rng(seed)

    def batch(shape):
        return dict(zip(("theta", "y"), simulate(rng, shape[0]), strict=True))

    workflow = bf.BasicWorkflow(
        bf.simulators.LambdaSimulator(batch, is_batched=True),
        inference_network=bf.networks.CouplingFlow(depth=2, transform="spline"),
        summary_network=bf.networks.DeepSet(1, embed_dim=32, depth=1, dropout=0.0),
        optimizer=keras.optimizers.Adam(rate, global_clipnorm=2.0),
        inference_variables="theta",
        summary_variables="y",
    )

    def look(*_):
        model = workflow.estimator
        model.jax_state_sync()
        model.stop_training = watch.is_done(
            lambda theta, y: model.log_prob({"theta": theta, "y": y})
        )

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=look)]
    workflow.fit_online(1000, 300, BATCH, keep_optimizer=True, callbacks=callbacks, verbose=0)
    return watch.result()


def peers():
    """At each goal, a peer's best median over seeds counts, among its learning rates."""
    rows = []

    def add(name, *settings):
        medians = [np.median([run["reached"] for run in runs], axis=0) for runs in settings]
        times = [f"{x:.1f}" if x < np.inf else "not reached" for x in np.min(medians, axis=0)]
        nats = max(np.median([run["nats"] for run in runs]) for runs in settings)
        row = {f"Seconds to {goal} nats": x for goal, x in zip(GOALS, times, strict=True)}
        rows.append({"Method": name, **row, "Most nats": f"{nats:.3f}"})
        print(name, settings, file=sys.stderr, flush=True)

    add("InformativeStatistic", [harness.fresh(ours, seed, 100_000) for seed in SEEDS])
    add("The same, cut short", *([harness.fresh(ours, s, steps) for s in SEEDS] for steps in CUTS))
    for peer, rates in {with_sbijax: RATES, with_sbi: RATES, with_bayesflow: RATES[:1]}.items():
        name = peer.__name__.removeprefix("with_")
        if name in os.environ.get("PEERS", name).split():
            add(name, *([harness.fresh(peer, seed, rate) for seed in SEEDS] for rate in rates))
    harness.show(rows)


def peak(rounds):
    """The tolerance is made negative, so that training never stops by itself."""
    from numpyro_fisher.summaries import learning

    learning._TOLERANCE = -1.0
    method = nf.InformativeStatistic(mixture, "theta", max_steps=100 * rounds)
    steps = method.run(0, np.zeros((ROWS, 3))).verdict.checks["steps"]
    return {"Simulations": f"{128 * steps:,.0f}", "Peak GB": round(harness.peak_gb(), 2)}


def memory():
    harness.show([harness.fresh(peak, rounds) for rounds in (20, 200)])


if __name__ == "__main__":
    harness.main(peers, memory)

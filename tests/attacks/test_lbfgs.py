"""L-BFGS on a model whose loss has many local minima."""


def test_random_starts_shorten_the_distances_on_a_robust_model(run):
    with_noise, without_noise = (run(f"lbfgs:noise={noise}", target="robust", samples=20) for noise in (2, 0))
    assert with_noise.median_distance < 3.2 < without_noise.median_distance

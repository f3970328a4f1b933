from rltask import learners


def assert_resumes_exactly(learner, folder):
    """Trains for three epochs at once, and then for two and one more."""
    runs = [
        learners.train(folder / name, learner=learner, n_epochs=n)
        for name, n in zip("abb", (3, 2, 3), strict=True)
    ]
    for row in runs[0] + runs[2]:
        del row["seconds"]
    assert runs[0] == runs[2]

"""Training loops in numpy, scikit-learn and LightGBM, as people write them."""

import copy
import random
from dataclasses import dataclass, field

import lightgbm as lgb
import numpy as np
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.utils import shuffle

import budwood as bw

_rng = np.random.default_rng(0)
X = _rng.normal(size=(120, 5))
Y = (X[:, 0] + X[:, 1] * X[:, 2] + _rng.normal(0, 0.3, 120) > 0).astype(int)
X_TRAIN, X_VAL, Y_TRAIN, Y_VAL = X[:90], X[90:], Y[:90], Y[90:]


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def adam_by_hand(config):
    rng = np.random.default_rng(1)
    params = {"W1": rng.normal(0, 0.5, (5, 4)), "W2": rng.normal(0, 0.5, 4)}
    m = {name: np.zeros_like(p) for name, p in params.items()}
    v = {name: np.zeros_like(p) for name, p in params.items()}
    t = 0
    for epoch in bw.steps(4, model=params):
        for idx in np.array_split(rng.permutation(len(X)), 3):
            hidden = np.tanh(X[idx] @ params["W1"])
            error = (sigmoid(hidden @ params["W2"]) - Y[idx]) / len(idx)
            grads = {
                "W2": hidden.T @ error,
                "W1": X[idx].T @ (np.outer(error, params["W2"]) * (1 - hidden**2)),
            }
            t += 1
            for name, grad in grads.items():
                m[name] = 0.9 * m[name] + 0.1 * grad
                v[name] = 0.999 * v[name] + 0.001 * grad**2
                update = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.999**t)) + 1e-8)
                params[name] -= config["lr"] * update
        bw.report(loss=log_loss(Y, sigmoid(np.tanh(X @ params["W1"]) @ params["W2"])))


def rebound_weights_and_an_order_shuffled_in_place(config):
    np.random.seed(3)
    w = np.zeros(5)
    order = np.arange(len(X))
    lr, previous = 0.5, np.inf
    for epoch in bw.steps(4, model=w):
        np.random.shuffle(order)
        for i in order[:20]:
            w = w - lr * (sigmoid(X[i] @ w) - Y[i]) * X[i]
        loss = log_loss(Y, sigmoid(X @ w))
        lr = lr * 1.05 if loss < previous else lr / 2
        previous = loss
        bw.report(loss=loss)
    return {"last_loss": loss, "epochs": epoch + 1, "norm": np.linalg.norm(w)}


@dataclass
class Search:
    sigma: float = 0.5
    best_fitness: float = -np.inf
    hall_of_fame: list = field(default_factory=list)


def evolution_strategy(config):
    rng = np.random.RandomState(0)
    picker = random.Random(0)
    mean = np.zeros(5)
    search = Search()
    for generation in bw.steps(4, model=mean):
        population = mean + search.sigma * rng.randn(8, 5)
        if search.hall_of_fame:
            population[0] = picker.choice(search.hall_of_fame)
        fitness = np.array([-np.mean((sigmoid(X @ w) - Y) ** 2) for w in population])
        elite = population[np.argsort(fitness)[-3:]]
        mean[:] = elite.mean(axis=0)
        search.sigma *= 0.9
        search.hall_of_fame.append(elite[-1])
        search.best_fitness = max(search.best_fitness, fitness.max())
        bw.report(loss=-search.best_fitness, mean_fitness=fitness.mean())


class Dense:
    def __init__(self, n_in, n_out, rng):
        self.weight = rng.normal(0, 0.3, (n_in, n_out))
        self.grad = np.zeros_like(self.weight)

    def forward(self, x):
        self.x = x
        self.out = np.tanh(x @ self.weight)
        return self.out

    def backward(self, upstream):
        local = upstream * (1 - self.out**2)
        self.grad[...] = self.x.T @ local
        return local @ self.weight.T


class Momentum:
    def __init__(self, layers, lr):
        self.pairs = [(layer.weight, layer.grad) for layer in layers]
        self.velocities = [np.zeros_like(weight) for weight, _ in self.pairs]
        self.lr = lr

    def step(self):
        for (weight, grad), velocity in zip(self.pairs, self.velocities):
            velocity *= 0.9
            velocity -= self.lr * grad
            weight += velocity


def network_from_scratch(config):
    rng = np.random.default_rng(0)
    layers = [Dense(5, 4, rng), Dense(4, 1, rng)]
    optimizer = Momentum(layers, config["lr"])
    for epoch in bw.steps(4, model=layers):
        out = X
        for layer in layers:
            out = layer.forward(out)
        error = out - Y[:, None]
        upstream = error / len(X)
        for layer in reversed(layers):
            upstream = layer.backward(upstream)
        optimizer.step()
        bw.report(loss=np.mean(error**2))


def partial_fit_with_a_running_scaler(config):
    x_train, x_val, y_train, y_val = train_test_split(X, Y, random_state=0)
    scaler = StandardScaler()
    model = SGDClassifier(loss="log_loss", alpha=0.01, random_state=0)
    for epoch in bw.steps(4, model=model):
        x_train, y_train = shuffle(x_train, y_train, random_state=epoch)
        scaler.partial_fit(x_train[:30])
        model.partial_fit(scaler.transform(x_train[:30]), y_train[:30], classes=np.unique(Y))
        bw.report(loss=log_loss(y_val, model.predict_proba(scaler.transform(x_val))))


def mlp_classifier_with_the_best_copy(config):
    model = MLPClassifier((6,), learning_rate_init=config["lr"], batch_size=30, random_state=0)
    best_score, best_model = np.inf, None
    for epoch in bw.steps(4, model=model):
        model.partial_fit(X_TRAIN, Y_TRAIN, classes=[0, 1])
        score = log_loss(Y_VAL, model.predict_proba(X_VAL))
        if score < best_score - 0.1:
            best_score, best_model = score, copy.deepcopy(model)
        bw.report(loss=score, train_loss=model.loss_)
    return {"accuracy": best_model.score(X_VAL, Y_VAL), "curve": sum(model.loss_curve_)}


def boosting_with_warm_start(config):
    model = GradientBoostingClassifier(
        n_estimators=1, max_depth=2, subsample=0.7, warm_start=True, random_state=0
    )
    for stage in bw.steps(3, model=model):
        model.n_estimators += 2
        model.fit(X_TRAIN, Y_TRAIN)
        bw.report(loss=log_loss(Y_VAL, model.predict_proba(X_VAL)))


def a_step_for_each_fold(config):
    base = LogisticRegression(C=1.0)
    splits = list(StratifiedKFold(3, shuffle=True, random_state=0).split(X, Y))
    out_of_fold = np.zeros(len(X))
    models = []
    model = clone(base)
    for fold in bw.steps(len(splits), model=model):
        train_idx, val_idx = splits[fold]
        model = clone(base).fit(X[train_idx], Y[train_idx])
        out_of_fold[val_idx] = model.predict_proba(X[val_idx])[:, 1]
        models.append(model)
        bw.report(fold_loss=log_loss(Y[val_idx], out_of_fold[val_idx]))
    return {"loss": log_loss(Y, out_of_fold), "slope": np.mean([m.coef_[0, 0] for m in models])}


LIGHTGBM = {"objective": "binary", "num_leaves": 4, "min_data_in_leaf": 5, "verbose": -1}


def lightgbm_continued_from_init_model(config):
    params = {**LIGHTGBM, "learning_rate": 0.3, "num_threads": 1}
    booster = lgb.train(params, lgb.Dataset(X_TRAIN, Y_TRAIN), num_boost_round=1)
    for stage in bw.steps(3, model=booster):
        params["learning_rate"] *= 0.8
        train_set = lgb.Dataset(X_TRAIN, Y_TRAIN)
        booster = lgb.train(params, train_set, num_boost_round=2, init_model=booster)
        bw.report(loss=log_loss(Y_VAL, booster.predict(X_VAL)), trees=booster.num_trees())


def lightgbm_updated_in_place(config):
    params = {**LIGHTGBM, "bagging_fraction": 0.7, "bagging_freq": 1, "num_threads": 1}
    booster = lgb.Booster(params, lgb.Dataset(X_TRAIN, Y_TRAIN))
    for iteration in bw.steps(4, model=booster):
        booster.update()
        bw.report(loss=log_loss(Y_VAL, booster.predict(X_VAL)))

"""Loops of reinforcement learning with gymnasium, as people write them."""

import copy
import random
from collections import defaultdict, deque, namedtuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

import budwood as bw

Transition = namedtuple("Transition", "state action reward next_state done")


def network(outputs=2):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


def tabular_q_learning(config):
    env = gym.make("FrozenLake-v1", is_slippery=True)
    env.reset(seed=0)
    env.action_space.seed(0)
    q = np.zeros((env.observation_space.n, env.action_space.n))
    visits = defaultdict(int)
    epsilon = 1.0
    for episode in bw.steps(5, model=q):
        state, _ = env.reset()
        done = False
        while not done:
            action = env.action_space.sample() if random.random() < epsilon else q[state].argmax()
            next_state, reward, terminated, truncated, _ = env.step(action)
            visits[state, action] += 1
            target = reward - 0.01 + 0.9 * q[next_state].max()
            q[state, action] += (target - q[state, action]) / visits[state, action]
            state, done = next_state, terminated or truncated
        epsilon = max(0.1, epsilon * 0.8)
        bw.report(value=q.sum(), visited=len(visits))
    env.close()


def reinforce_with_a_running_reward(config):
    env = gym.make("CartPole-v1", max_episode_steps=15)
    env.reset(seed=1)
    policy = network()
    optimizer = torch.optim.Adam(policy.parameters(), config["lr"])
    running_reward = 10.0
    for episode in bw.steps(4, model=policy):
        state, _ = env.reset()
        log_probs, rewards = [], []
        for t in range(100):
            dist = Categorical(logits=policy(torch.from_numpy(state)))
            action = dist.sample()
            log_probs.append(dist.log_prob(action))
            state, reward, terminated, truncated, _ = env.step(action.item())
            rewards.append(reward)
            if terminated or truncated:
                break
        returns = torch.tensor(np.cumsum(rewards[::-1])[::-1].copy())
        loss = -(torch.stack(log_probs) * (returns - running_reward)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running_reward = 0.05 * sum(rewards) + 0.95 * running_reward
        bw.report(reward=running_reward, loss=loss.item())


def dqn_with_replay_and_a_target_network(config):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    env.action_space.seed(0)
    q_net = network()
    target_net = copy.deepcopy(q_net)
    optimizer = torch.optim.Adam(q_net.parameters(), config["lr"])
    memory = deque(maxlen=30)
    state, _ = env.reset(seed=0)
    frames, episodes = 0, 0
    for step in bw.steps(4, model=q_net):
        for _ in range(12):
            if random.random() < 0.95**frames:
                action = env.action_space.sample()
            else:
                action = q_net(torch.as_tensor(state)).argmax().item()
            next_state, reward, terminated, truncated, info = env.step(action)
            memory.append(Transition(state, action, reward, next_state, terminated))
            state = next_state
            frames += 1
            if terminated or truncated:
                episodes += 1
                state, _ = env.reset()
        batch = Transition(*map(np.array, zip(*random.sample(memory, 8))))
        with torch.no_grad():
            future = target_net(torch.as_tensor(batch.next_state)).max(1).values.numpy()
        target = torch.as_tensor(batch.reward + 0.99 * future * ~batch.done).float()
        values = q_net(torch.as_tensor(batch.state))[range(8), batch.action]
        loss = F.smooth_l1_loss(values, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 2 == 1:
            target_net.load_state_dict(q_net.state_dict())
        bw.report(loss=loss.item(), episodes=episodes)


def actor_critic_on_vector_environments(config):
    def make_env():
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    envs = gym.vector.SyncVectorEnv([make_env for _ in range(2)])
    actor, critic = network(), network(outputs=1)
    optimizer = torch.optim.RMSprop([*actor.parameters(), *critic.parameters()], 0.01)
    horizon = 8
    obs = torch.zeros(horizon, 2, 4)
    actions = torch.zeros(horizon, 2, dtype=torch.long)
    rewards = torch.zeros(horizon, 2)
    next_obs = torch.Tensor(envs.reset(seed=0)[0])
    for update in bw.steps(4, model=actor):
        for t in range(horizon):
            obs[t] = next_obs
            with torch.no_grad():
                actions[t] = Categorical(logits=actor(next_obs)).sample()
            next_obs, reward, _, _, _ = envs.step(actions[t].numpy())
            next_obs, rewards[t] = torch.Tensor(next_obs), torch.tensor(reward)
        advantage = rewards.flip(0).cumsum(0).flip(0) - critic(obs).squeeze(-1)
        log_prob = Categorical(logits=actor(obs)).log_prob(actions)
        loss = -(log_prob * advantage.detach()).mean() + 0.5 * advantage.pow(2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        bw.report(loss=loss.item())
    envs.close()


class ReplayBuffer:
    def __init__(self, capacity, seed):
        self.states = np.zeros((capacity, 3), dtype=np.float32)
        self.actions = np.zeros((capacity, 1), dtype=np.float32)
        self.rewards = np.zeros((capacity, 1), dtype=np.float32)
        self.rng = np.random.default_rng(seed)
        self.position, self.size = 0, 0

    def add(self, state, action, reward):
        i = self.position
        self.states[i], self.actions[i], self.rewards[i] = state, action, reward
        self.position = (i + 1) % len(self.states)
        self.size = min(self.size + 1, len(self.states))

    def sample(self, n):
        idx = self.rng.integers(self.size, size=n)
        return (torch.as_tensor(a[idx]) for a in (self.states, self.actions, self.rewards))


class Agent:
    def __init__(self, lr):
        self.actor = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        self.target = copy.deepcopy(self.critic)
        self.optimizers = [torch.optim.Adam(n.parameters(), lr) for n in (self.actor, self.critic)]
        self.buffer = ReplayBuffer(16, seed=0)
        self.noise = np.zeros(1)

    def act(self, state):
        self.noise += -0.15 * self.noise + 0.2 * np.random.randn(1)
        return 2 * self.actor(torch.as_tensor(state)).detach().numpy() + self.noise

    def learn(self):
        states, actions, rewards = self.buffer.sample(6)
        critic_loss = F.mse_loss(self.critic(torch.cat([states, actions], 1)), rewards)
        actor_loss = -self.target(torch.cat([states, self.actor(states)], 1)).mean()
        for optimizer, loss in zip(self.optimizers, (actor_loss, critic_loss)):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        for target, online in zip(self.target.parameters(), self.critic.parameters()):
            target.data.lerp_(online.data, 0.1)
        return critic_loss.item()


def agent_class_with_a_ring_buffer(config):
    env = gym.make("Pendulum-v1", max_episode_steps=6)
    agent = Agent(config["lr"])
    scores = deque(maxlen=3)
    for episode in bw.steps(4, model=agent.actor):
        state, _ = env.reset(seed=7 if episode == 0 else None)
        score, truncated = 0.0, False
        while not truncated:
            action = agent.act(state)
            next_state, reward, _, truncated, _ = env.step(action)
            agent.buffer.add(state, action, reward)
            state = next_state
            score += reward
        scores.append(score)
        bw.report(loss=agent.learn(), mean_score=np.mean(scores))

# @package hydra
callbacks:
  budwood_trial:
    _target_: hydra_plugins.budwood_trial.TrialCallback

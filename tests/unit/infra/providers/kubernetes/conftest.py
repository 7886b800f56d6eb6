from kube.fixtures import load as load

# Four nodes on this machine, shared by two teams. docs/reference/scheduling.md lists the keys.
name: shared
nodes: 4
provider: local
teams:
  research: {quota: 2}
  product: {quota: 2, borrow_limit: 1}
priority_classes: {urgent: 100, batch: -10}
grace: 2m

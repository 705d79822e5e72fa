apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outboxd
spec:
  maxUnavailable: 1
  # A relay that is stuck on Kafka must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: outboxd

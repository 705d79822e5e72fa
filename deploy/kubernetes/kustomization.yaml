apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - disruption-budget.yaml

# Its name changes with its contents, so an edit restarts the pods.
configMapGenerator:
  - name: outboxd
    files: [outboxd.toml]

# Point this at the image that you built from the Dockerfile. The placeholder cannot resolve.
images:
  - name: outboxd
    newName: registry.invalid/outboxd
    newTag: 0.1.0

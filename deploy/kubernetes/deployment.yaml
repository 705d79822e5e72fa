apiVersion: apps/v1
kind: Deployment
metadata:
  name: outboxd
  labels:
    app.kubernetes.io/name: outboxd
spec:
  # Whichever holds the replication slot leads. The other waits, and counts as ready.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: outboxd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: outboxd
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: outboxd
      containers:
        - name: outboxd
          image: outboxd
          args: [run]
          envFrom:
            - secretRef:
                name: outboxd # DATABASE_URL and KAFKA_BROKERS
          ports:
            - name: http
              containerPort: 9464
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              # A row is held whole: allow several times your largest.
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/outboxd
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: outboxd

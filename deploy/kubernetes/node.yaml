# A node on every host. It needs an etcd, and the Secret "tensorway" with the key "token".
apiVersion: v1
kind: ConfigMap
metadata:
  name: tensorway
data:
  address: etcd://etcd:2379/main
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensorway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorway
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # The old pod holds the port and the memory file, so it must go first.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorway
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7412"
    spec:
      # The host's address outlives the pod, and its traffic skips the overlay network.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # The drain gets 120 s. With a disk, a clean stop then takes up to 28 s.
      terminationGracePeriodSeconds: 165
      initContainers:
        # The kubelet makes a hostPath folder for root.
        - name: own-folders
          image: tensorway:0.1.0
          command: [chown, "7411:7411", /run/tensorway, /var/lib/tensorway]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: memory, mountPath: /run/tensorway}
            - {name: disk, mountPath: /var/lib/tensorway}
      containers:
        - name: node
          image: tensorway:0.1.0
          args:
            - serve
            # On IPv6, write [$(HOST_IP)].
            - --listen=$(HOST_IP):7411
            - --metrics-listen=$(HOST_IP):7412
            - --cluster=$(TENSORWAY_ADDRESS)
            # Long enough to pull an image and start again.
            - --grace=120
            - --memory=16GiB
            - --state-dir=/run/tensorway
            - --keep-memory
            - --disk=/var/lib/tensorway
            - --disk-size=100GiB
          env:
            - name: HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - name: TENSORWAY_ADDRESS
              valueFrom:
                configMapKeyRef: {name: tensorway, key: address}
            - name: TENSORWAY_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorway, key: token}
          ports:
            - {name: cache, containerPort: 7411}
            - {name: metrics, containerPort: 7412}
          # A pod is not told whether it will come back, so the other members always get its write-once values.
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, 'tensorway drain --timeout 120 --address "$HOST_IP:7411" || true']
          # It allocates all of its memory before it serves.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The memory file counts against the limit. A CPU limit would stall clients, so there is none.
          resources:
            requests: {cpu: "2", memory: 19Gi}
            limits: {memory: 19Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 7411
            runAsGroup: 7411
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: memory, mountPath: /run/tensorway}
            - {name: disk, mountPath: /var/lib/tensorway}
      volumes:
        # Not an emptyDir: client pods mount it too, and it outlives this pod.
        - name: memory
          hostPath: {path: /dev/shm/tensorway, type: DirectoryOrCreate}
        - name: disk
          hostPath: {path: /var/lib/tensorway, type: DirectoryOrCreate}

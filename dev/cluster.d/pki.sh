# shellcheck shell=bash
# Credentials. Every component has its real identity, so RBAC and NodeRestriction apply.

new_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 "$@" 2>>"$LOGS/openssl.log"
}

identity() { # NAME SUBJECT [SANS]: a key, a certificate and a kubeconfig that uses them
  new_certificate -subj "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -keyout "$PKI/$1.key" -out "$PKI/$1.crt" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    -addext "subjectAltName=${3:-DNS:$1}"
  cat >"$PKI/$1.conf" <<END
apiVersion: v1
kind: Config
current-context: local
clusters: [{name: local, cluster: {server: "$API", certificate-authority: $PKI/ca.crt}}]
users: [{name: $1, user: {client-certificate: $PKI/$1.crt, client-key: $PKI/$1.key}}]
contexts: [{name: local, context: {cluster: local, user: $1}}]
END
  chmod 600 "$PKI/$1.conf"
}

make_pki() {
  local n
  mkdir -m 700 "$PKI"
  new_certificate -subj /CN=local-ca -addext keyUsage=critical,keyCertSign,digitalSignature \
    -keyout "$PKI/ca.key" -out "$PKI/ca.crt"
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/sa.key"
  identity admin /O=system:masters/CN=admin
  identity apiserver /CN=kube-apiserver "IP:$NET.1,IP:$SERVICES.1,DNS:kubernetes.default.svc"
  for n in controller-manager scheduler proxy; do identity "$n" "/CN=system:kube-$n"; done
  for n in $(node_numbers); do identity "node-$n" "/O=system:nodes/CN=system:node:node-$n" "IP:$NET.$n"; done
}

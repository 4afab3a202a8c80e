"""The gRPC face of users, invitations and machines."""

from rainband.errors import NotFoundError, StateError
from rainband.job.release import VERSION, release_conflict
from rainband.rpc.address import Address
from rainband.rpc.decode import copied
from rainband.v1 import access_pb2 as pb
from rainband.v1.access_pb2_grpc import AccessServiceServicer
from rainband_coordinator.accounts import users
from rainband_coordinator.accounts.admission import Admission, Terms
from rainband_coordinator.decide.callers import Role
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.serve.gate import caller_of
from rainband_coordinator.serve.serving import Context, answering
from rainband_coordinator.store.database.accounts import Machine


class AccessService(AccessServiceServicer):
    def __init__(self, coordinator: Coordinator, admission: Admission) -> None:
        self._coordinator, self._admission = coordinator, admission
        self._accounts = coordinator.database.accounts

    async def GetCaller(
        self, request: pb.GetCallerRequest, context: Context
    ) -> pb.GetCallerResponse:
        async with answering(context):
            caller = caller_of(self._coordinator, context)
            if caller.role is not Role.MACHINE:
                [user] = (u for u in users.everyone(self._accounts) if u.name == caller.name)
                browser_ca = self._admission.browser_ca
                return pb.GetCallerResponse(user=copied(pb.User, user), browser_ca=browser_ca)
            if (machine := self._accounts.machine(caller.name)) is None:
                raise NotFoundError(f"there is no machine {caller.name!r}")
        return pb.GetCallerResponse(machine=self._describe(machine))

    async def ListUsers(
        self, request: pb.ListUsersRequest, context: Context
    ) -> pb.ListUsersResponse:
        async with answering(context):
            found = users.everyone(self._accounts)
        return pb.ListUsersResponse(users=(copied(pb.User, user) for user in found))

    async def AddUser(self, request: pb.AddUserRequest, context: Context) -> pb.AddUserResponse:
        async with answering(context):
            users.add(self._coordinator, request.name, request.is_admin, request.token)
        return pb.AddUserResponse()

    async def RemoveUser(
        self, request: pb.RemoveUserRequest, context: Context
    ) -> pb.RemoveUserResponse:
        async with answering(context):
            users.remove(self._coordinator, request.name)
        return pb.RemoveUserResponse()

    async def Invite(self, request: pb.InviteRequest, context: Context) -> pb.InviteResponse:
        async with answering(context):
            inviter = caller_of(self._coordinator, context).name
            invitation = self._admission.invite(inviter, copied(Terms, request))
        return pb.InviteResponse(invitation=str(invitation))

    async def CancelInvitations(
        self, request: pb.CancelInvitationsRequest, context: Context
    ) -> pb.CancelInvitationsResponse:
        async with answering(context):
            self._admission.cancel_invitations()
        return pb.CancelInvitationsResponse()

    async def Redeem(self, request: pb.RedeemRequest, context: Context) -> pb.RedeemResponse:
        async with answering(context):
            self._admission.redeem(request.secret, request.token, request.name)
        return pb.RedeemResponse()

    async def Certify(self, request: pb.CertifyRequest, context: Context) -> pb.CertifyResponse:
        response = pb.CertifyResponse()
        async with answering(context):
            if conflict := release_conflict("this machine", request.version, VERSION):
                raise StateError(conflict)
            if request.address:
                response.certificate = await self._admission.certify(
                    caller_of(self._coordinator, context).name,
                    Address.parse(request.address),
                    request.public_key,
                )
        return response

    async def ListMachines(
        self, request: pb.ListMachinesRequest, context: Context
    ) -> pb.ListMachinesResponse:
        async with answering(context):
            found = self._accounts.machines()
        return pb.ListMachinesResponse(machines=map(self._describe, found))

    async def RevokeMachine(
        self, request: pb.RevokeMachineRequest, context: Context
    ) -> pb.RevokeMachineResponse:
        async with answering(context):
            self._admission.revoke(request.name)
        return pb.RevokeMachineResponse()

    def _describe(self, machine: Machine) -> pb.Machine:
        nodes = self._coordinator.cluster.nodes.values()
        names = sorted(n.name for n in nodes if n.connected and n.machine == machine.name)
        return copied(pb.Machine, machine, nodes=names)
